//! Culvert: in ztunnel's place where there are pods, and with explicit forwards elsewhere.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use anyhow::{Context, Result};

use super::adapter::{Route, Running};
use super::ztunnel::{self, Mesh};
use super::{Pair, Proxy, WORKERS, cert_dir, istio, spiffe_id};
use crate::http::Connection;
use crate::place::{Side, Testbed};

const METRICS_PORT: u16 = 15020;

pub(super) fn start(
    testbed: &Testbed,
    side: Side,
    proxy: Proxy,
    pair: Pair,
    route: &Route,
) -> Result<Running> {
    let mut command = command(testbed, side, proxy)?;
    if let Some(mib) = pair.max_buffered_mib {
        command.env("CULVERT_MAX_BUFFERED_BYTES", format!("{mib}Mi"));
    }
    if side == Side::Server {
        command.envs(
            pair.http_metrics
                .then_some(("CULVERT_HTTP_METRICS", "true")),
        );
        let policies = istio::resources(testbed.policy_context(), pair)?;
        command.arg("--policies");
        command.arg(testbed.configure("policies.yaml", &policies)?);
    }
    let port = if testbed.pod(side).is_some() {
        ztunnel::capture(testbed, side, &Mesh::of(pair), &mut command)?
    } else {
        let file = format!("{}.yaml", side.name());
        command.arg("--config");
        command.arg(testbed.configure(&file, &forwarding(testbed, side, route, pair.access_log)?)?);
        match side {
            Side::Client => route.entry.port(),
            _ => route.tunnel.port(),
        }
    };
    Running::start(testbed, side, &mut command, port)
}

pub(super) fn command(testbed: &Testbed, side: Side, proxy: Proxy) -> Result<Command> {
    let mut command = testbed.bench.tools.command(proxy.tool())?;
    command.arg("proxy");
    command.arg("--cert-dir").arg(cert_dir(testbed, side)?);
    Ok(command)
}

/// Whether the proxy in the server's pod has Istio's count of requests.
pub(super) fn has_counted_requests(testbed: &Testbed) -> Result<bool> {
    let scrape = || {
        let connection = Connection::new(TcpStream::connect((Ipv4Addr::LOCALHOST, METRICS_PORT))?)?;
        (&connection).write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        io::read_to_string(&connection)
    };
    let metrics = testbed.namespace(Side::Server)?.enter(scrape);
    let metrics = metrics.context("cannot read the proxy's metrics")?;
    Ok(metrics.contains("\nistio_requests_total{"))
}

fn forwarding(testbed: &Testbed, side: Side, route: &Route, access_log: bool) -> Result<String> {
    let Route {
        entry,
        tunnel,
        application,
    } = route;
    let role = match side {
        Side::Client => format!(
            "forwards:
  - listen: {entry}
    to: {application}
    hbone: {}
    identity: {}",
            testbed.path_to(*tunnel)?,
            spiffe_id(Side::Server)
        ),
        _ => format!(
            "inbound:
  listen: {tunnel}
  ports:
    - port: {}
      to: {application}",
            application.port()
        ),
    };
    let metrics = testbed.address(side, METRICS_PORT)?;
    Ok(format!(
        "version: 1\nworkers: {WORKERS}\naccessLog: {access_log}\nmetrics: {metrics}\n{role}\n"
    ))
}
