//! The proxies that can be measured, and a pair of them.

use super::policy::Policy;
use crate::tools::Tool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proxy {
    Culvert,
    Ztunnel,
    EnvoyHttp,
    EnvoyTcp,
    /// Those of a mesh that a cluster has installed.
    IstioSidecar,
    Linkerd,
}

impl Proxy {
    pub(super) fn tool(self) -> Tool {
        match self {
            Self::Culvert => Tool::Culvert,
            Self::Ztunnel => Tool::Ztunnel,
            Self::EnvoyHttp | Self::EnvoyTcp => Tool::Envoy,
            Self::IstioSidecar | Self::Linkerd => Tool::Kubectl,
        }
    }
}

/// A proxy in front of the application, and as a rule another beside the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    pub(crate) client: Option<Proxy>,
    pub(crate) server: Proxy,
    pub(crate) policy: Policy,
    pub(crate) mtls: bool,
    pub(crate) access_log: bool,
    /// Whether metrics are kept. Only Envoy can turn them off.
    pub(crate) metrics: bool,
}
