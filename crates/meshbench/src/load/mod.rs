//! Loads: what is sent through a variant, and the figures that it yields.

mod application;
mod bulk;
mod decision;
mod generator;
mod idle;
mod kind;
mod metric;
mod network;
pub(crate) mod remote;
mod requests;
mod sample;
mod settings;
mod upgrades;

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::http::{self, Connection};
use crate::place::{Side, Testbed};
use crate::plane::Deployment;
use crate::process::TIMEOUT;
pub(crate) use bulk::Sender;
pub(crate) use kind::Load;
pub(crate) use metric::Metric;
pub(crate) use network::{Direction, Flows};
pub(crate) use remote::Usage;
pub(crate) use sample::{RunFlag, Sample};
pub(crate) use settings::{Generator, Mix, Protocol, Requests, Server};

pub(crate) const APPLICATION_PORT: u16 = 8080;
/// The size of every response's body.
const BODY_SIZE: usize = 1024;
/// The size of each message over TLS, as in Istio's egress study.
const TLS_PAYLOAD: usize = 620;

/// Opens `count` connections through the deployment, and makes one request on each.
fn connect(testbed: &Testbed, deployment: &Deployment, count: u32) -> Result<Vec<Connection>> {
    let (entry, request) = (deployment.entry, deployment.request_head(0));
    let open = |_| {
        let connection = Connection::new(TcpStream::connect_timeout(&entry, TIMEOUT)?)?;
        http::call(&connection, &request).map(|_| connection)
    };
    let connections = testbed.enter(Side::Client, || (0..count).map(open).collect());
    deployment.check()?;
    std::io::Result::context(connections, "a request before the measurement failed")
}

/// Rounds up, for the tools that take no fractions.
pub(crate) fn whole_seconds(length: Duration) -> Duration {
    Duration::from_secs_f64(length.as_secs_f64().ceil())
}
