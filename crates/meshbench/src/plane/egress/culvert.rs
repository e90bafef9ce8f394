//! Culvert as sidecar and as gateway, both reading the same Istio resources.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;

use super::{Egress, EgressMode};
use crate::place::{Side, Testbed};
use crate::plane::adapter::Running;
use crate::plane::ztunnel::{self, Mesh};
use crate::plane::{HBONE_PORT, OUTBOUND_PORT, WORKERS, culvert, istio, spiffe_id};

pub(super) fn start(testbed: &Testbed, egress: Egress, host: SocketAddr) -> Result<Vec<Running>> {
    let (port, gateway) = (host.port(), testbed.ip(Side::Gateway));
    let resources = testbed.configure(
        "resources.yaml",
        &resources(egress, port, testbed.ip(Side::Client)),
    )?;
    let nameserver = testbed.name_server()?;
    let command = |side: Side, settings: String| -> Result<_> {
        let config = format!(
            "version: 1\nworkers: {WORKERS}\naccessLog: false\negress:\n  nameservers: [{nameserver}]\n{settings}"
        );
        let config = testbed.configure(&format!("{}-config.yaml", side.name()), &config)?;
        let mut command = culvert::command(testbed, side, egress.proxy)?;
        command.arg("--policies").arg(&resources);
        command.arg("--config").arg(config);
        Ok(command)
    };
    let (transport, plaintext, gateway_port) = match egress.mode.has_mtls() {
        true => (
            format!("identity: '{}'", spiffe_id(Side::Gateway)),
            String::new(),
            HBONE_PORT,
        ),
        false => (
            "plaintext: true".to_owned(),
            format!("{{port: {port}}}"),
            port,
        ),
    };

    let mut proxies = Vec::new();
    if egress.mode.has_gateway() {
        let settings = format!("gateway:\n  name: egress\n  plaintext: [{plaintext}]\n");
        let mut command = command(Side::Gateway, settings)?;
        proxies.push(Running::start(
            testbed,
            Side::Gateway,
            &mut command,
            gateway_port,
        )?);
    }
    let settings = format!(
        "  registryOnly: true\n  gateways: [{{name: egress, address: {gateway}, {transport}}}]\n"
    );
    let mut command = command(Side::Client, settings)?;
    ztunnel::capture(testbed, Side::Client, &Mesh::CLIENT_ALONE, &mut command)?;
    proxies.push(Running::start(
        testbed,
        Side::Client,
        &mut command,
        OUTBOUND_PORT,
    )?);
    Ok(proxies)
}

fn resources(egress: Egress, port: u16, client: Ipv4Addr) -> String {
    let waypoint = if egress.mode.has_gateway() {
        "egress"
    } else {
        "none"
    };
    let resolution = if egress.mode == EgressMode::Wildcard {
        "DYNAMIC_DNS"
    } else {
        "DNS"
    };
    let mut documents = vec![format!(
        "apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: database
  namespace: default
  labels: {{istio.io/use-waypoint: {waypoint}}}
spec:
  hosts: ['{}']
  ports: [{{number: {port}, name: tls, protocol: TLS}}]
  resolution: {resolution}
",
        egress.declared_host()
    )];
    if egress.mode.has_gateway() {
        let source = match egress.mode.has_mtls() {
            true => format!("principals: [{}]", egress.allowed_principal()),
            false => format!("ipBlocks: [{client}]"),
        };
        let spec = format!(
            "  targetRefs: [{{group: networking.istio.io, kind: ServiceEntry, name: database}}]
  rules:
    - from: [{{source: {{{source}}}}}]
"
        );
        documents.push(istio::resource(
            "AuthorizationPolicy",
            "default",
            "database",
            &spec,
        ));
    }
    documents.join("---\n")
}
