//! Culvert: in ztunnel's place where there are pods, and with explicit forwards elsewhere.

use anyhow::Result;

use super::{Route, Running, WORKERS, cert_dir, istio, spiffe_id, ztunnel};
use crate::place::{Side, Site};
use crate::tools::Tool;

const METRICS_PORT: u16 = 15020;

pub(super) fn start(site: &Site, side: Side, route: &Route) -> Result<Running> {
    let mut command = site.bench.tools.command(Tool::Culvert)?;
    command.arg("proxy");
    command.arg("--cert-dir").arg(cert_dir(site, side)?);
    if side == Side::Server {
        let policies = istio::resources(site, route.policy)?;
        command.arg("--policies");
        command.arg(site.configure("policies.yaml", &policies)?);
    }
    let port = if site.pod(side).is_some() {
        ztunnel::capture(site, side, "[]", &mut command)?
    } else {
        let file = format!("{}.yaml", side.name());
        command.arg("--config");
        command.arg(site.configure(&file, &forwarding(site, side, route)?)?);
        match side {
            Side::Client => route.entry.port(),
            Side::Server => route.tunnel.port(),
        }
    };
    Running::start(site, side, &mut command, port)
}

fn forwarding(site: &Site, side: Side, route: &Route) -> Result<String> {
    let Route {
        entry,
        tunnel,
        application,
        ..
    } = route;
    let role = match side {
        Side::Client => format!(
            "forwards:
  - listen: {entry}
    to: {application}
    hbone: {}
    identity: {}",
            site.path_to(*tunnel)?,
            spiffe_id(Side::Server)
        ),
        Side::Server => format!(
            "inbound:
  listen: {tunnel}
  ports:
    - port: {}
      to: {application}",
            application.port()
        ),
    };
    let metrics = site.address(side, METRICS_PORT)?;
    Ok(format!(
        "version: 1\nworkers: {WORKERS}\naccessLog: false\nmetrics: {metrics}\n{role}\n"
    ))
}
