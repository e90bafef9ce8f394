//! The addresses and names that a policy is written for.

use std::net::Ipv4Addr;

use super::jwt::Issuer;
use crate::bench::Bench;

/// What a policy is written for.
#[derive(Clone, Copy)]
pub(crate) struct PolicyContext<'a> {
    pub(crate) client: Ipv4Addr,
    /// In the workloads' identities.
    pub(crate) namespace: &'a str,
    pub(crate) issuer: &'a Issuer,
}

impl<'a> PolicyContext<'a> {
    /// With the identities that meshbench's own CA issues.
    pub(crate) fn local(bench: &'a Bench, client: Ipv4Addr) -> Self {
        Self {
            client,
            namespace: "default",
            issuer: &bench.issuer,
        }
    }
}
