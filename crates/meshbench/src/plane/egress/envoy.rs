//! Envoy as sidecar and as gateway. For a wildcard, nginx behind the gateway dials what the SNI names.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use serde_json::{Value, json};

use super::Egress;
use crate::place::{Side, Testbed};
use crate::plane::adapter::Running;
use crate::plane::{cert_dir, envoy};
use crate::tools::Tool;

const SNI_PROXY_PORT: u16 = 8443;

pub(super) fn start(testbed: &Testbed, egress: Egress, host: SocketAddr) -> Result<Vec<Running>> {
    let inspector = envoy::extension("filters.listener.tls_inspector", "TlsInspector", json!({}));
    let by_name = json!({
        "filter_chain_match": {"server_names": [egress.declared_host()]},
        "filters": [envoy::tcp_proxy(&[])],
    });
    let (mut proxies, mut next) = (Vec::new(), host);
    if egress.has_sni_proxy() {
        proxies.push(sni_proxy(testbed, host.port())?);
        next = (Ipv4Addr::LOCALHOST, SNI_PROXY_PORT).into();
    }
    if egress.mode.has_gateway() {
        let (side, mut chain) = (Side::Gateway, by_name.clone());
        if egress.mode.has_mtls() {
            let only = Some(egress.allowed_principal());
            chain["transport_socket"] = envoy::downstream_tls(&cert_dir(testbed, side)?, only);
        }
        let filters = [inspector.clone()];
        proxies.push(envoy::launch(
            testbed,
            side,
            host.port(),
            &filters,
            chain,
            to(next),
        )?);
        next = (testbed.ip(side), host.port()).into();
    }
    let mut cluster = to(next);
    if egress.mode.has_mtls() {
        cluster["transport_socket"] =
            envoy::upstream_tls(&cert_dir(testbed, Side::Client)?, Side::Gateway);
        cluster["transport_socket"]["typed_config"]["sni"] = crate::place::EXTERNAL_HOST.into();
    }
    let port = envoy::capture(testbed, Side::Client)?;
    let filters = [envoy::original_destination(), inspector];
    proxies.push(envoy::launch(
        testbed,
        Side::Client,
        port,
        &filters,
        by_name,
        cluster,
    )?);
    Ok(proxies)
}

fn to(address: SocketAddr) -> Value {
    let address = json!({"address": address.ip(), "port_value": address.port()});
    envoy::cluster(json!({"load_assignment": {
        "cluster_name": "next",
        "endpoints": [{"lb_endpoints": [{"endpoint": {"address": {"socket_address": address}}}]}],
    }}))
}

fn sni_proxy(testbed: &Testbed, port: u16) -> Result<Running> {
    let (load, resolver) = (testbed.bench.tools.nginx_stream()?, testbed.name_server()?);
    let config = format!(
        "{load}daemon off;
master_process off;
pid sni-proxy.pid;
error_log stderr error;
events {{ worker_connections 8192; }}
stream {{
    server {{
        listen 127.0.0.1:{SNI_PROXY_PORT};
        resolver {resolver} ipv6=off;
        ssl_preread on;
        proxy_pass $ssl_preread_server_name:{port};
    }}
}}
"
    );
    let mut command = testbed.bench.tools.command(Tool::Nginx)?;
    command.args(["-e", "stderr", "-p", ".", "-c"]);
    command.arg(testbed.configure("sni-proxy.conf", &config)?);
    Ok(Running {
        side: Side::Gateway,
        process: testbed.start(Side::Gateway, "SNI proxy", &mut command)?,
        port: Some(SNI_PROXY_PORT),
        helpers: Vec::new(),
        _session: None,
    })
}
