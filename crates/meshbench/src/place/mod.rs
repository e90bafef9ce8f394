//! Where on this machine a run takes place. Studies and loads do not know which place they are in.

mod command;
mod external;
mod link;
mod machine;
mod programs;
mod tap;
mod testbed;

use anyhow::{Result, ensure};
use culvert_netns::Pods;
use serde::Deserialize;

pub(crate) use external::{ENDPOINTS, EXTERNAL_HOST};
pub(crate) use link::{LinkSpec, TCP_HEADERS, received_payload};
pub(crate) use machine::Machine;
pub(crate) use programs::Replaced;
pub(crate) use testbed::Testbed;

/// A kind of network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Place {
    /// Free ports on 127.0.0.1. Needs no privileges.
    Loopback,
    /// Network namespaces, in which proxies capture traffic as they do in a pod.
    Namespaces,
    /// Pods. Any study goes there when a cluster is named.
    Kubernetes,
}

impl Place {
    /// Fails, saying what to do, if this machine or user cannot have the place.
    pub(crate) fn check(self) -> Result<()> {
        ensure!(
            self != Self::Kubernetes,
            "this study runs only in Kubernetes; name a cluster with --context, since the current one is never assumed"
        );
        if self == Self::Namespaces {
            ensure!(
                rustix::process::geteuid().is_root(),
                "this study makes network namespaces, so run it as root; `quick` needs no root"
            );
            Pods::new()?.client.capture()?;
        }
        Ok(())
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Loopback => "Loopback, with explicit forwards",
            Self::Namespaces => "Network namespaces on one machine, with iptables capture",
            Self::Kubernetes => "Kubernetes",
        }
    }
}

/// One end of the traffic, or the egress gateway or the waypoint on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
    Gateway,
}

impl Side {
    /// Also the side's workload and service account.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
            Self::Gateway => "gateway",
        }
    }
}
