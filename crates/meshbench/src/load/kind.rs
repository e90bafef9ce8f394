//! The kinds of load.

use std::time::Duration;

use anyhow::Result;

use super::bulk::Sender;
use super::metric::Metric;
use super::network::{self, Flows};
use super::sample::Sample;
use super::settings::{Requests, Server};
use super::{decision, idle, upgrades};
use crate::place::Testbed;
use crate::plane::Variant;
use crate::tools::{Input, Tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    Requests(Requests),
    /// One TCP stream.
    Bulk(Sender),
    /// Connections that make one request each, then stay open.
    Idle {
        connections: u32,
    },
    /// No traffic: the server's policy decides one request over and over.
    Decision,
    Flows(Flows),
    /// Connections on a link that is down for the length of the run.
    Outage,
    SlowReaders {
        count: u16,
    },
    /// Connections that stay open while the proxies are replaced, once in each length of the run.
    Upgrades {
        connections: u16,
        count: u8,
    },
}

impl Load {
    pub(crate) fn inputs(&self) -> Vec<Input> {
        match self {
            Self::Requests(load) => {
                let programs = [load.generator.tool().into(), load.server.program()];
                let files = load.mix.into_iter().flat_map(|it| [&it.targets, &it.data]);
                let files = files.flatten().map(|path| Input::Data(path));
                programs.into_iter().chain(files).collect()
            }
            Self::Bulk(sender) => vec![sender.tool().into()],
            Self::Idle { .. } => vec![Tool::Nginx.into()],
            Self::Decision
            | Self::Flows(_)
            | Self::Outage
            | Self::SlowReaders { .. }
            | Self::Upgrades { .. } => Vec::new(),
        }
    }

    /// Whether its runs can give `metric`.
    pub(crate) fn yields(&self, metric: Metric) -> bool {
        use Metric::*;
        match self {
            Self::Requests(load) => match metric {
                GeneratorCpuPerRequest => load.server == Server::Nginx,
                RequestsPerSecond
                | Mean
                | P50
                | P90
                | P95
                | P99
                | ProxyCpu
                | ProxyCpuPerRequest
                | MachineCpuPerRequest
                | ServerProxyCpuPerRequest
                | ResidentMemory => true,
                _ => false,
            },
            Self::Bulk(_) => matches!(
                metric,
                BitsPerSecond | ProxyCpuPerGigabyte | MachineCpuPerGigabyte
            ),
            Self::Idle { .. } => matches!(metric, ResidentMemory | MemoryPerConnection),
            Self::Decision => metric == DecisionTime,
            Self::Flows(flows) => match metric {
                P50 | P90 | NewConnectionP50 | Unanswered => flows.probed,
                _ => matches!(metric, BitsPerSecond | Fairness),
            },
            Self::Upgrades { .. } => matches!(metric, Survivors | P99 | LongestPause | UpgradeTime),
            Self::Outage => matches!(metric, Survivors | Recovery),
            Self::SlowReaders { .. } => matches!(
                metric,
                Survivors | BitsPerSecond | Fairness | ResidentMemory
            ),
        }
    }

    /// Deploys `variant`, and measures it for `length`.
    pub(crate) fn run(
        &self,
        testbed: &Testbed,
        variant: &Variant,
        length: Duration,
    ) -> Result<Sample> {
        match self {
            Self::Requests(requests) => requests.run(testbed, variant, length),
            Self::Bulk(sender) => sender.run(testbed, variant, length),
            Self::Idle { connections } => idle::run(testbed, variant, *connections),
            Self::Decision => decision::run(testbed, variant, length),
            Self::Flows(flows) => flows.run(testbed, variant, length),
            Self::Upgrades { connections, count } => {
                upgrades::run(testbed, variant, (*connections, *count), length)
            }
            Self::Outage => network::outage(testbed, variant, length),
            Self::SlowReaders { count } => network::slow_readers(testbed, variant, *count, length),
        }
    }
}
