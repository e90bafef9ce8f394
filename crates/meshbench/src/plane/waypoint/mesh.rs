//! The mesh as each Culvert is told of it, in ztunnel's local YAML.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::Result;

use super::SERVICE;
use crate::place::{ENDPOINTS, Side, Testbed};
use crate::plane::ztunnel::Mesh;
use crate::plane::{HBONE_PORT, Proxy, culvert};

const HOSTNAME: &str = "server.default.svc.cluster.local";

/// Culvert for `side`, in a mesh whose application listens on `port`.
pub(super) fn command(testbed: &Testbed, side: Side, port: u16) -> Result<Command> {
    let file = format!("{}.yaml", side.name());
    let local = testbed.configure(&file, &local_yaml(testbed, side, port))?;
    let mut command = culvert::command(testbed, side, Proxy::Culvert)?;
    command.envs(Mesh::CLIENT_ALONE.environment(side, &local));
    Ok(command)
}

fn local_yaml(testbed: &Testbed, reader: Side, port: u16) -> String {
    let alone = |side: Side| workload(side.name(), side, &[testbed.ip(side)], "");
    let mut text = format!(
        "workloads:\n{}",
        [Side::Client, Side::Gateway].map(alone).concat()
    );
    // One proxy stands in for the nodes of all three endpoints.
    if reader == Side::Server {
        return text + &workload(reader.name(), reader, &ENDPOINTS, "");
    }
    let ports = format!("{{{}: {port}}}", SERVICE.port());
    let services = format!("default/{HOSTNAME}: {ports}");
    for (index, ip) in ENDPOINTS.into_iter().enumerate() {
        text += &workload(&format!("server-{index}"), Side::Server, &[ip], &services);
    }
    let (vip, waypoint) = (SERVICE.ip(), testbed.ip(Side::Gateway));
    text + &format!(
        "services:
  - {{name: server, namespace: default, hostname: {HOSTNAME}, vips: [/{vip}], ports: {ports},
     waypoint: {{destination: /{waypoint}, hboneMtlsPort: {HBONE_PORT}}}}}\n"
    )
}

fn workload(name: &str, side: Side, ips: &[Ipv4Addr], services: &str) -> String {
    let account = side.name();
    format!(
        "  - {{uid: {name}, name: {name}, namespace: default, serviceAccount: {account}, node: {account},
     workloadName: {account}, workloadIps: {ips:?}, protocol: HBONE, services: {{{services}}}}}\n"
    )
}
