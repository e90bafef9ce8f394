//! Culvert: in ztunnel's place where there are pods, and with explicit forwards elsewhere.

use std::process::Command;

use anyhow::Result;

use super::adapter::{Route, Running};
use super::ztunnel::{self, Mesh};
use super::{Pair, WORKERS, cert_dir, istio, spiffe_id};
use crate::place::{Side, Testbed};
use crate::tools::Tool;

const METRICS_PORT: u16 = 15020;

pub(super) fn start(testbed: &Testbed, side: Side, pair: Pair, route: &Route) -> Result<Running> {
    let mut command = command(testbed, side)?;
    if side == Side::Server {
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

pub(super) fn command(testbed: &Testbed, side: Side) -> Result<Command> {
    let mut command = testbed.bench.tools.command(Tool::Culvert)?;
    command.arg("proxy");
    command.arg("--cert-dir").arg(cert_dir(testbed, side)?);
    Ok(command)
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
