//! Envoy as an HTTP sidecar with mutual TLS, and no filter but the router.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{OUTBOUND_PORT, Route, Rule, Running, WORKERS, cert_dir, spiffe_id};
use crate::place::{Side, Site};
use crate::tools::Tool;

const INBOUND_PORT: u16 = 15006;
/// Exempts the proxy's own connections from capture, as in Istio's sidecar.
const GROUP: u32 = 1337;

pub(super) fn start(site: &Site, side: Side, route: &Route) -> Result<Running> {
    let policy = route.policy;
    ensure!(
        (policy.rule, policy.count) == (Rule::Principal, 1),
        "the Envoy adapter cannot express {}",
        policy.description()
    );
    let (port, chain, peer) = match side {
        Side::Client => (
            OUTBOUND_PORT,
            format!("OUTPUT ! -o lo -m owner ! --gid-owner {GROUP}"),
            spiffe_id(Side::Server),
        ),
        Side::Server => (
            INBOUND_PORT,
            "PREROUTING".to_owned(),
            format!("spiffe://{}", policy.principal()),
        ),
    };
    let pod = site.pod(side).context("capture needs network namespaces")?;
    let redirect = format!("--wait -t nat -A {chain} -p tcp -j REDIRECT --to-ports {port}");
    pod.run("iptables", &redirect)?;

    let config = bootstrap(side, port, tls(site, side, &peer)?);
    let config = site.configure(&format!("{}.json", side.name()), &format!("{config:#}\n"))?;
    let mut command = site.bench.tools.command(Tool::Envoy)?;
    command.gid(GROUP).arg("--config-path").arg(config);
    command.args(["--concurrency", &WORKERS.to_string()]);
    command.args(["--disable-hot-restart", "--log-level", "error"]);
    Running::start(site, side, &mut command, port)
}

fn bootstrap(side: Side, port: u16, tls: Value) -> Value {
    let manager = json!({
        "stat_prefix": "bench",
        "route_config": {"virtual_hosts": [{
            "name": "all",
            "domains": ["*"],
            "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "original", "timeout": "0s"}}],
        }]},
        "http_filters": [extension("filters.http.router", "Router", json!({}))],
    });
    let mut chain = json!({"filters": [
        extension("filters.network.http_connection_manager", "HttpConnectionManager", manager),
    ]});
    let mut cluster = json!({
        "name": "original",
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        // The defaults, 1,024 of each, would turn load into errors.
        "circuit_breakers": {"thresholds": [
            {"max_connections": 100_000, "max_pending_requests": 100_000, "max_requests": 100_000},
        ]},
    });
    let transport = |message, settings| extension("transport_sockets.tls", message, settings);
    match side {
        Side::Client => {
            let settings = json!({"common_tls_context": tls});
            cluster["transport_socket"] = transport("UpstreamTlsContext", settings);
        }
        Side::Server => {
            let settings = json!({"common_tls_context": tls, "require_client_certificate": true});
            chain["transport_socket"] = transport("DownstreamTlsContext", settings);
        }
    }
    json!({"static_resources": {
        "listeners": [{
            "address": {"socket_address": {"address": "0.0.0.0", "port_value": port}},
            "listener_filters": [extension("filters.listener.original_dst", "OriginalDst", json!({}))],
            "filter_chains": [chain],
        }],
        "clusters": [cluster],
    }})
}

/// TLS 1.3 with the side's certificate, for the one `peer`.
fn tls(site: &Site, side: Side, peer: &str) -> Result<Value> {
    let dir = cert_dir(site, side)?;
    let file = |name| json!({"filename": dir.join(name).to_string_lossy()});
    Ok(json!({
        "tls_params": {
            "tls_minimum_protocol_version": "TLSv1_3",
            "tls_maximum_protocol_version": "TLSv1_3",
        },
        "tls_certificates": [
            {"certificate_chain": file("cert-chain.pem"), "private_key": file("key.pem")},
        ],
        "validation_context": {
            "trusted_ca": file("root-cert.pem"),
            "match_typed_subject_alt_names": [{"san_type": "URI", "matcher": {"exact": peer}}],
        },
    }))
}

fn extension(name: &str, message: &str, mut settings: Value) -> Value {
    settings["@type"] = format!("type.googleapis.com/envoy.extensions.{name}.v3.{message}").into();
    json!({"name": format!("envoy.{name}"), "typed_config": settings})
}
