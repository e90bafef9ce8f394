//! Envoy as a sidecar, for TCP or for HTTP.

mod filters;

use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::adapter::Running;
use super::{
    Action, INBOUND_PORT, OUTBOUND_PORT, Pair, Policy, PolicyContext, Proxy, Rule, WORKERS,
    cert_dir, principal, spiffe_id,
};
use crate::place::{Side, Testbed};
use crate::tools::Tool;
pub(super) use filters::extension;

/// Exempts the proxy's own connections from capture, as in Istio's sidecar.
pub(super) const GROUP: u32 = 1337;
/// The name of a cluster that is given none.
const UPSTREAM: &str = "upstream";

pub(super) fn start(testbed: &Testbed, side: Side, proxy: Proxy, pair: Pair) -> Result<Running> {
    let config = sidecar(
        testbed.policy_context(),
        &cert_dir(testbed, side)?,
        side,
        proxy,
        pair,
    )?;
    run(testbed, side, capture(testbed, side)?, &config)
}

/// The side's configuration, with its certificates in `certs`.
pub(crate) fn sidecar(
    policy_context: PolicyContext,
    certs: &Path,
    side: Side,
    proxy: Proxy,
    pair: Pair,
) -> Result<Value> {
    let policy = pair.policy;
    // The check of the peer's certificate is all that one principal needs.
    let by_certificate =
        (policy.rule, policy.count, policy.action) == (Rule::Principal, 1, Action::Allow);
    let filtered = (side == Side::Server && !by_certificate).then_some(policy);
    let mut chain =
        json!({"filters": network_filters(policy_context, proxy, filtered, pair.access_log)?});
    let mut cluster = cluster(json!({"type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"}));
    if pair.mtls && side == Side::Client {
        cluster["transport_socket"] = upstream_tls(certs, Side::Server);
    } else if pair.mtls {
        let only = by_certificate.then(|| policy.entries(policy_context).concat());
        chain["transport_socket"] = downstream_tls(certs, only);
    }
    let port = if side == Side::Client {
        OUTBOUND_PORT
    } else {
        INBOUND_PORT
    };
    let mut config = config(port, &[original_destination()], chain, cluster);
    if !pair.metrics {
        config["stats_config"] = json!({"stats_matcher": {"reject_all": true}});
    }
    Ok(config)
}

fn network_filters(
    policy_context: PolicyContext,
    proxy: Proxy,
    policy: Option<Policy>,
    access_log: bool,
) -> Result<Vec<Value>> {
    let logger = extension("access_loggers.stream", "StdoutAccessLog", json!({}));
    let loggers = Vec::from_iter(access_log.then_some(logger));
    if proxy == Proxy::EnvoyTcp {
        let rbac = policy.map(|policy| filters::network(policy_context, policy));
        return Ok(rbac.into_iter().chain([tcp_proxy(&loggers)]).collect());
    }
    let http = policy.map_or(Ok(Vec::new()), |policy| {
        filters::http(policy_context, policy)
    })?;
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": UPSTREAM, "timeout": "0s"}});
    Ok(vec![connection_manager(http, &[route], &loggers)])
}

/// The network filter that puts requests through these HTTP `filters`, and routes them.
pub(super) fn connection_manager(
    mut filters: Vec<Value>,
    routes: &[Value],
    loggers: &[Value],
) -> Value {
    filters.push(extension("filters.http.router", "Router", json!({})));
    let manager = json!({
        "stat_prefix": "bench",
        "access_log": loggers,
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        "http_filters": filters,
    });
    extension(
        "filters.network.http_connection_manager",
        "HttpConnectionManager",
        manager,
    )
}

/// Redirects the side's traffic as a sidecar's rules do, and returns the port that it goes to.
pub(super) fn capture(testbed: &Testbed, side: Side) -> Result<u16> {
    let (port, chain) = match side {
        Side::Client => (
            OUTBOUND_PORT,
            format!("OUTPUT ! -o lo -m owner ! --gid-owner {GROUP}"),
        ),
        _ => (INBOUND_PORT, "PREROUTING".to_owned()),
    };
    let redirect = format!("--wait -t nat -A {chain} -p tcp -j REDIRECT --to-ports {port}");
    testbed.namespace(side)?.run("iptables", &redirect)?;
    Ok(port)
}

/// Starts an Envoy with one listener, one filter chain and one cluster.
pub(super) fn launch(
    testbed: &Testbed,
    side: Side,
    port: u16,
    listener_filters: &[Value],
    chain: Value,
    cluster: Value,
) -> Result<Running> {
    run(
        testbed,
        side,
        port,
        &config(port, listener_filters, chain, cluster),
    )
}

fn config(port: u16, listener_filters: &[Value], chain: Value, cluster: Value) -> Value {
    json!({"static_resources": {
        "listeners": [{
            "address": {"socket_address": {"address": "0.0.0.0", "port_value": port}},
            "listener_filters": listener_filters,
            "filter_chains": [chain],
        }],
        "clusters": [cluster],
    }})
}

pub(super) fn run(testbed: &Testbed, side: Side, port: u16, config: &Value) -> Result<Running> {
    let config = testbed.configure(&format!("{}.json", side.name()), &format!("{config:#}\n"))?;
    let mut command = testbed.proxy_command(Tool::Envoy)?;
    command.gid(GROUP).arg("--config-path").arg(config);
    if let Some(config) = &testbed.overrides.config {
        command.arg("--config-yaml").arg(config.to_string());
    }
    Running::start(testbed, side, command.args(flags()), port)
}

pub(crate) fn flags() -> [String; 5] {
    let workers = WORKERS.to_string();
    [
        "--concurrency",
        &workers,
        "--disable-hot-restart",
        "--log-level",
        "error",
    ]
    .map(str::to_owned)
}

pub(super) fn cluster(mut settings: Value) -> Value {
    if settings["name"].is_null() {
        settings["name"] = UPSTREAM.into();
    }
    // The defaults, 1,024 of each, would turn load into errors.
    settings["circuit_breakers"] = json!({"thresholds": [
        {"max_connections": 100_000, "max_pending_requests": 100_000, "max_requests": 100_000},
    ]});
    settings
}

pub(super) fn tcp_proxy(loggers: &[Value]) -> Value {
    let settings = json!({"stat_prefix": "bench", "cluster": UPSTREAM, "access_log": loggers});
    extension("filters.network.tcp_proxy", "TcpProxy", settings)
}

pub(super) fn original_destination() -> Value {
    extension("filters.listener.original_dst", "OriginalDst", json!({}))
}

/// Mutual TLS from the client's sidecar to `peer`.
pub(super) fn upstream_tls(certs: &Path, peer: Side) -> Value {
    let settings = json!({"common_tls_context": tls(certs, json!({"exact": spiffe_id(peer)}))});
    extension("transport_sockets.tls", "UpstreamTlsContext", settings)
}

/// Mutual TLS for `only` that principal, or else for any of the namespace.
pub(super) fn downstream_tls(certs: &Path, only: Option<String>) -> Value {
    let peer = match only {
        Some(only) => json!({"exact": format!("spiffe://{only}")}),
        None => json!({"prefix": format!("spiffe://{}", principal(""))}),
    };
    let settings =
        json!({"common_tls_context": tls(certs, peer), "require_client_certificate": true});
    extension("transport_sockets.tls", "DownstreamTlsContext", settings)
}

/// TLS 1.3 with the certificate in `certs`, for peers whose SPIFFE id fits the matcher.
fn tls(certs: &Path, peer: Value) -> Value {
    let file = |name| json!({"filename": certs.join(name).to_string_lossy()});
    json!({
        "tls_params": {
            "tls_minimum_protocol_version": "TLSv1_3",
            "tls_maximum_protocol_version": "TLSv1_3",
        },
        "tls_certificates": [
            {"certificate_chain": file("cert-chain.pem"), "private_key": file("key.pem")},
        ],
        "validation_context": {
            "trusted_ca": file("root-cert.pem"),
            "match_typed_subject_alt_names": [{"san_type": "URI", "matcher": peer}],
        },
    })
}
