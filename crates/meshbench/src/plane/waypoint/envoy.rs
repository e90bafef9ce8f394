//! Envoy as the waypoint. As in Istio, one listener ends HBONE, an internal one routes, and another
//! starts HBONE again. It has none of Istio's own filters, so it keeps only Envoy's statistics.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Waypoint, prefixes};
use crate::place::{ENDPOINTS, Side, Testbed};
use crate::plane::adapter::Running;
use crate::plane::envoy::{self, extension};
use crate::plane::{HBONE_PORT, cert_dir};

/// Each names an internal listener, and the cluster that leads to or from it.
const MAIN: &str = "main_internal";
const ORIGINATE: &str = "connect_originate";

const SERVICE_CLUSTER: &str = "service";

/// The filter state that carries the caller's identity to the internal listener.
const PRINCIPAL: &str = "io.istio.peer_principal";

pub(super) fn start(testbed: &Testbed, waypoint: Waypoint, port: u16) -> Result<Running> {
    let certs = cert_dir(testbed, Side::Gateway)?;
    let main = json!({"address": {"envoy_internal_address": {"server_listener_name": MAIN}}});
    let endpoints = ENDPOINTS.map(|ip| {
        let address = format!("{ip}:{port}");
        json!({
            "endpoint": {"address": {
                "envoy_internal_address": {"server_listener_name": ORIGINATE, "endpoint_id": address},
            }},
            "metadata": {"filter_metadata": {"envoy.filters.listener.original_dst": {"local": address}}},
        })
    });
    let config = json!({
        "bootstrap_extensions": [extension("bootstrap.internal_listener", "InternalListener", json!({}))],
        "static_resources": {
            "listeners": [terminating(&certs), routing(waypoint), originating()],
            "clusters": [
                internal_cluster(MAIN, &[json!({"endpoint": main})]),
                internal_cluster(SERVICE_CLUSTER, &endpoints),
                tunnels(&certs),
            ],
        },
    });
    envoy::run(testbed, Side::Gateway, HBONE_PORT, &config)
}

fn terminating(certs: &Path) -> Value {
    let principal = json!({"on_request_headers": [{
        "object_key": PRINCIPAL,
        "factory_key": "envoy.string",
        "format_string": {"text_format_source": {"inline_string": "%DOWNSTREAM_PEER_URI_SAN%"}},
        "shared_with_upstream": "ONCE",
    }]});
    let route = json!({
        "match": {"connect_matcher": {}},
        "route": {"cluster": MAIN, "upgrade_configs": [{"upgrade_type": "CONNECT", "connect_config": {}}]},
    });
    let filter = extension("filters.http.set_filter_state", "Config", principal);
    let mut manager = envoy::connection_manager(vec![filter], &[route], &[]);
    manager["typed_config"]["http2_protocol_options"] = json!({"allow_connect": true});
    json!({
        "name": "connect_terminate",
        "address": {"socket_address": {"address": "0.0.0.0", "port_value": HBONE_PORT}},
        "filter_chains": [{"filters": [manager], "transport_socket": with_h2(envoy::downstream_tls(certs, None))}],
    })
}

fn routing(waypoint: Waypoint) -> Value {
    let principal = format!("spiffe://{}", waypoint.allowed_principal());
    let rules = json!({"rules": {"policies": {"server": {
        "permissions": [{"any": true}],
        "principals": [{"filter_state": {"key": PRINCIPAL, "string_match": {"exact": principal}}}],
    }}}});
    let routes = Vec::from_iter(prefixes().map(|prefix| {
        json!({"match": {"path_separated_prefix": prefix}, "route": {"cluster": SERVICE_CLUSTER, "timeout": "0s"}})
    }));
    let rbac = extension("filters.http.rbac", "RBAC", rules);
    let manager = envoy::connection_manager(vec![rbac], &routes, &[]);
    json!({"name": MAIN, "internal_listener": {}, "filter_chains": [{"filters": [manager]}]})
}

fn originating() -> Value {
    let settings = json!({
        "stat_prefix": ORIGINATE,
        "cluster": ORIGINATE,
        "tunneling_config": {"hostname": "%DOWNSTREAM_LOCAL_ADDRESS%"},
    });
    json!({
        "name": ORIGINATE,
        "internal_listener": {},
        "listener_filters": [envoy::original_destination()],
        "filter_chains": [{"filters": [extension("filters.network.tcp_proxy", "TcpProxy", settings)]}],
    })
}

fn internal_cluster(name: &str, endpoints: &[Value]) -> Value {
    let transport = json!({
        "passthrough_metadata": [{"kind": {"host": {}}, "name": "envoy.filters.listener.original_dst"}],
        "transport_socket": extension("transport_sockets.raw_buffer", "RawBuffer", json!({})),
    });
    envoy::cluster(json!({
        "name": name,
        "lb_policy": "LEAST_REQUEST",
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "transport_socket": extension("transport_sockets.internal_upstream", "InternalUpstreamTransport", transport),
    }))
}

fn tunnels(certs: &Path) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    envoy::cluster(json!({
        "name": ORIGINATE,
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"upstream_port_override": HBONE_PORT},
        "typed_extension_protocol_options": {OPTIONS: {
            "@type": format!("type.googleapis.com/{OPTIONS}"),
            "explicit_http_config": {"http2_protocol_options": {"allow_connect": true}},
        }},
        "transport_socket": with_h2(envoy::upstream_tls(certs, Side::Server)),
    }))
}

fn with_h2(mut tls: Value) -> Value {
    tls["typed_config"]["common_tls_context"]["alpn_protocols"] = json!(["h2"]);
    tls
}
