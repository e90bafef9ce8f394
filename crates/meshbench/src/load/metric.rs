//! The figures that a run can yield.

use culvert_results::format::Unit;
use serde::{Deserialize, Serialize};

/// Values are in seconds, bytes, bits per second or events per second. The names are those in
/// study files and `summary.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Metric {
    RequestsPerSecond,
    BitsPerSecond,
    Mean,
    P50,
    P90,
    P95,
    P99,
    /// All proxies together, as a share of one core.
    ProxyCpu,
    /// All proxies together.
    ProxyCpuPerRequest,
    ProxyCpuPerGigabyte,
    /// Every core, whatever it worked for.
    MachineCpuPerGigabyte,
    MachineCpuPerRequest,
    ServerProxyCpuPerRequest,
    GeneratorCpuPerRequest,
    /// All proxies together.
    ResidentMemory,
    MemoryPerConnection,
    DecisionTime,
    /// Opening a connection, and one small request on it.
    NewConnectionP50,
    /// The share of requests that failed, or had no answer when the run ended.
    Unanswered,
    /// Jain's index of the bytes that each flow moved.
    Fairness,
    /// The share of connections that still work.
    Survivors,
    /// From the end of an outage to the first answer on a new connection.
    Recovery,
    /// The slowest answer, from when its request was due.
    LongestPause,
    /// From the signal that starts an upgrade until the old process has gone and the new one listens.
    UpgradeTime,
}

impl Metric {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::RequestsPerSecond => "Requests/s",
            Self::BitsPerSecond => "Throughput",
            Self::Mean => "Mean latency",
            Self::P50 => "p50",
            Self::P90 => "p90",
            Self::P95 => "p95",
            Self::P99 => "p99",
            Self::ProxyCpu => "Proxy CPU, of one core",
            Self::ProxyCpuPerRequest => "Proxy CPU per request",
            Self::ProxyCpuPerGigabyte => "Proxy CPU per GB",
            Self::MachineCpuPerGigabyte => "Machine CPU per GB",
            Self::MachineCpuPerRequest => "Machine CPU per request",
            Self::DecisionTime => "One decision",
            Self::ServerProxyCpuPerRequest => "Server proxy CPU per request",
            Self::GeneratorCpuPerRequest => "Generator CPU per request",
            Self::ResidentMemory => "Proxy memory",
            Self::MemoryPerConnection => "Memory per idle connection",
            Self::NewConnectionP50 => "p50 on a new connection",
            Self::Unanswered => "Unanswered",
            Self::Fairness => "Fairness",
            Self::Survivors => "Survivors",
            Self::Recovery => "Until a new connection works",
            Self::LongestPause => "Longest pause",
            Self::UpgradeTime => "One upgrade",
        }
    }

    pub(crate) fn unit(self) -> Unit {
        match self {
            Self::RequestsPerSecond => Unit::PerSecond,
            Self::BitsPerSecond => Unit::BitsPerSecond,
            Self::ResidentMemory | Self::MemoryPerConnection => Unit::Bytes,
            Self::ProxyCpu | Self::Unanswered | Self::Fairness | Self::Survivors => Unit::Share,
            Self::Mean
            | Self::P50
            | Self::P90
            | Self::P95
            | Self::MachineCpuPerGigabyte
            | Self::MachineCpuPerRequest
            | Self::DecisionTime
            | Self::NewConnectionP50
            | Self::Recovery
            | Self::LongestPause
            | Self::UpgradeTime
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
            Self::ProxyCpu
                | Self::ProxyCpuPerRequest
                | Self::ProxyCpuPerGigabyte
                | Self::ServerProxyCpuPerRequest
                | Self::ResidentMemory
                | Self::MemoryPerConnection
                | Self::UpgradeTime
        )
    }

    pub(crate) fn is_of_machine(self) -> bool {
        matches!(
            self,
            Self::MachineCpuPerGigabyte | Self::MachineCpuPerRequest
        )
    }

    /// The sign that goes before a goal.
    pub(crate) fn bound(self) -> char {
        if self.higher_is_better() {
            '≥'
        } else {
            '≤'
        }
    }

    pub(crate) fn higher_is_better(self) -> bool {
        matches!(
            self,
            Self::RequestsPerSecond | Self::BitsPerSecond | Self::Fairness | Self::Survivors
        )
    }
}
