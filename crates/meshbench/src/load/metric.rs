//! The figures that a run can yield.

use culvert_results::format::Unit;
use serde::Serialize;

/// Values are in seconds, bytes, bits per second or events per second. The names are those in
/// `summary.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Metric {
    RequestsPerSecond,
    BitsPerSecond,
    P50,
    P99,
    /// Both proxies together.
    ProxyCpuPerRequest,
    ProxyCpuPerGigabyte,
    ServerProxyCpuPerRequest,
    GeneratorCpuPerRequest,
    /// Both proxies together.
    ResidentMemory,
    MemoryPerConnection,
}

impl Metric {
    pub(crate) fn unit(self) -> Unit {
        match self {
            Self::RequestsPerSecond => Unit::PerSecond,
            Self::BitsPerSecond => Unit::BitsPerSecond,
            Self::ResidentMemory | Self::MemoryPerConnection => Unit::Bytes,
            Self::P50
            | Self::P99
            | Self::ProxyCpuPerRequest
            | Self::ProxyCpuPerGigabyte
            | Self::ServerProxyCpuPerRequest
            | Self::GeneratorCpuPerRequest => Unit::Seconds,
        }
    }

    pub(crate) fn is_of_proxies(self) -> bool {
        matches!(
            self,
            Self::ProxyCpuPerRequest
                | Self::ProxyCpuPerGigabyte
                | Self::ServerProxyCpuPerRequest
                | Self::ResidentMemory
                | Self::MemoryPerConnection
        )
    }

    pub(crate) fn higher_is_better(self) -> bool {
        matches!(self, Self::RequestsPerSecond | Self::BitsPerSecond)
    }
}
