//! The kinds of load.

use std::time::Duration;

use anyhow::Result;

use super::bulk::Sender;
use super::metric::Metric;
use super::sample::Sample;
use super::settings::{Requests, Server};
use super::{decision, idle};
use crate::place::Testbed;
use crate::plane::Variant;
use crate::tools::Tool;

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
}

impl Load {
    pub(crate) fn tools(&self) -> Vec<Tool> {
        match self {
            Self::Requests(requests) => vec![requests.generator.tool(), requests.server.tool()],
            Self::Bulk(sender) => vec![sender.tool()],
            Self::Idle { .. } => vec![Tool::Nginx],
            Self::Decision => Vec::new(),
        }
    }

    /// Whether its runs can give `metric`.
    pub(crate) fn yields(&self, metric: Metric) -> bool {
        use Metric::*;
        match metric {
            BitsPerSecond | ProxyCpuPerGigabyte | MachineCpuPerGigabyte => {
                matches!(self, Self::Bulk(_))
            }
            MemoryPerConnection => matches!(self, Self::Idle { .. }),
            DecisionTime => *self == Self::Decision,
            ResidentMemory => matches!(self, Self::Requests(_) | Self::Idle { .. }),
            GeneratorCpuPerRequest => {
                matches!(self, Self::Requests(load) if load.server == Server::Nginx)
            }
            RequestsPerSecond
            | Mean
            | P50
            | P90
            | P95
            | P99
            | ProxyCpu
            | ProxyCpuPerRequest
            | MachineCpuPerRequest
            | ServerProxyCpuPerRequest => matches!(self, Self::Requests(_)),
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
        }
    }
}
