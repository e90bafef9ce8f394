//! The proxies that can be measured, and a pair of them.

use super::overrides::Overrides;
use super::policy::Policy;
use super::policy_files::PolicyFiles;
use crate::tools::Tool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proxy {
    Culvert,
    /// Release 0.1.0, which some targets are set against.
    FirstCulvert,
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
            Self::FirstCulvert => Tool::FirstCulvert,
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
    /// Whether one process is both, as the proxy of a node that has the two pods.
    pub(crate) node_proxy: bool,
    pub(crate) policy: Policy,
    /// They take the place of `policy`.
    pub(crate) policy_files: Option<&'static PolicyFiles>,
    pub(crate) overrides: &'static Overrides,
    pub(crate) mtls: bool,
    pub(crate) access_log: bool,
    /// Whether metrics are kept. Only Envoy can turn them off.
    pub(crate) metrics: bool,
    /// Whether Culvert keeps HTTP metrics for a port that no rule inspects.
    pub(crate) http_metrics: bool,
    /// What each Culvert may buffer, if not its default.
    pub(crate) max_buffered_mib: Option<u16>,
}
