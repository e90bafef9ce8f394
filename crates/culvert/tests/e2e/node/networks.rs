//! Double HBONE, with Envoy as the other network's gateway.

use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::api::workload::{
    Destination, GatewayAddress, NetworkAddress, Service, Workload,
};
use culvert_testkit::istiod::resources::{self, behind, from_principal, octets, policy};
use culvert_testkit::netns::Pod;
use serde_json::json;
use tempfile::TempDir;

use super::OPENED;
use crate::harness::cluster::{AppPod, Cluster, Node, VIP, api};
use crate::harness::wire::{End, exchange_bulk};
use crate::harness::{CLIENT, Peer, SERVER, eventually};

const GATEWAY: &str = "cluster.local/ns/gateways/sa/west";

/// `web` on the network `east`, and `httpbin` on `west`.
struct Networks {
    near: Node,
    far: Node,
    web: AppPod,
    httpbin: AppPod,
    _gateway: (Peer, Pod, TempDir),
    cluster: Cluster,
}

/// `foo/api`, with an address on the caller's network.
fn service(identity: &str) -> Service {
    let mut service = api();
    service.addresses[0].network = "east".into();
    service.subject_alt_names = vec![format!("spiffe://{identity}")];
    service
}

impl Networks {
    /// The gateway speaks no TLS later than `version`.
    fn start(version: &str, variables: &[(&str, &str)]) -> Self {
        let cluster = Cluster::new();
        let mut web = cluster.unannounced("shop", "web", 1);
        let mut httpbin = cluster.unannounced("foo", "httpbin", 2);
        (web.workload.network, httpbin.workload.network) = ("east".into(), "west".into());
        let (pod, folder) = (cluster.lan.join(9).unwrap(), tempfile::tempdir().unwrap());
        cluster.ca.write_dir(GATEWAY, &folder);
        let config = envoy_config(version, httpbin.pod.ipv4());
        let mut envoy = Command::new("envoy");
        envoy.args([
            "--disable-hot-restart",
            "--concurrency",
            "1",
            "--config-yaml",
            &config,
        ]);
        let envoy = Peer(
            pod.spawn(envoy.current_dir(&folder).stderr(Stdio::null()))
                .unwrap(),
        );
        eventually("Envoy", || {
            pod.enter(|| TcpStream::connect((pod.ipv4(), 15008)).ok())
        });

        // As istiod describes another network: a gateway, and one endpoint with no address.
        let gateway = Workload {
            uid: format!("NetworkGateway/west/{}/15008", pod.ipv4()),
            network: "west".into(),
            ..resources::pod("gateways", "west", &[pod.ipv4().into()])
        };
        let remote = Workload {
            network: "west".into(),
            network_gateway: Some(GatewayAddress {
                destination: Some(Destination::Address(NetworkAddress {
                    network: "west".into(),
                    address: octets(pod.ipv4().into()),
                    length: None,
                })),
                hbone_mtls_port: 15008,
            }),
            ..resources::pod("foo", "split-horizon", &[])
        };
        let api = service(SERVER);
        let remote = behind(&api, remote).into();
        (cluster.istiod).push([
            web.resource(),
            httpbin.resource(),
            gateway.into(),
            remote,
            api.into(),
        ]);
        Self {
            near: cluster.launch(101, variables).serve(&[&web]),
            far: cluster.node(102, &[&httpbin]),
            web,
            httpbin,
            _gateway: (envoy, pod, folder),
            cluster,
        }
    }

    fn expect_refusal(&self) {
        self.cluster.istiod.settle(2);
        self.web.call(VIP).expect_nothing();
        self.httpbin.application.expect_no_connection();
    }
}

/// Ends the outer tunnel of a CONNECT to `foo/api`, and relays its bytes to `endpoint`.
fn envoy_config(version: &str, endpoint: Ipv4Addr) -> String {
    let typed = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let address = |ip: Ipv4Addr| json!({"socket_address": {"address": ip, "port_value": 15008}});
    let route = json!({
        "match": {"connect_matcher": {}},
        "route": {"cluster": "api", "upgrade_configs": [{"upgrade_type": "CONNECT", "connect_config": {}}]},
    });
    let manager = json!({
        "@type": typed("filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "hbone",
        "http2_protocol_options": {"allow_connect": true},
        "route_config": {"virtual_hosts": [{"name": "api", "domains": ["api.foo.svc.cluster.local:80"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": typed("filters.http.router.v3.Router")}}],
    });
    let tls = json!({
        "@type": typed("transport_sockets.tls.v3.DownstreamTlsContext"),
        "require_client_certificate": true,
        "common_tls_context": {
            "alpn_protocols": ["h2"],
            "tls_params": {"tls_maximum_protocol_version": version},
            "tls_certificates": [{"certificate_chain": {"filename": "cert-chain.pem"}, "private_key": {"filename": "key.pem"}}],
            "validation_context": {"trusted_ca": {"filename": "root-cert.pem"}},
        },
    });
    let chain = json!({
        "filters": [{"name": "http", "typed_config": manager}],
        "transport_socket": {"name": "tls", "typed_config": tls},
    });
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(endpoint)}}]}]);
    json!({"static_resources": {
        "listeners": [{"address": address(Ipv4Addr::UNSPECIFIED), "filter_chains": [chain]}],
        "clusters": [{"name": "api", "load_assignment": {"cluster_name": "api", "endpoints": endpoints}}],
    }})
    .to_string()
}

#[test]
fn each_end_knows_the_other_and_not_the_gateway() {
    let mesh = Networks::start("TLSv1_3", &[]);
    let mut flow = mesh.web.reach(VIP, &mesh.httpbin);
    exchange_bulk(&mut flow.client, &mut flow.server, 3_000_000);
    flow.server.finish();
    flow.client.expect_end(End::Fin);
    flow.client.send("still open");
    flow.client.finish();
    flow.server.expect("still open");
    flow.server.expect_end(End::Fin);

    let labels = [
        format!(r#"source_principal="spiffe://{CLIENT}""#),
        format!(r#"destination_principal="spiffe://{SERVER}""#),
        r#"source_workload="web""#.to_owned(),
        r#"destination_workload="httpbin""#.to_owned(),
        r#"destination_service="api.foo.svc.cluster.local""#.to_owned(),
    ];
    for node in [&mesh.near, &mesh.far] {
        assert_eq!(
            node.metric(OPENED, &labels.each_ref().map(String::as_str)),
            1.0
        );
    }
    // The inner tunnel ends with its connection.
    (mesh.far.pod).enter(|| mesh.far.proxy.wait_for_use("tunnels", 0));

    let mut reset = mesh.web.reach(VIP, &mesh.httpbin);
    reset.server.reset();
    reset.client.expect_end(End::Reset);
}

#[test]
fn the_far_end_must_prove_the_services_identity_and_judges_the_caller() {
    let mesh = Networks::start("TLSv1_3", &[]);
    mesh.cluster.istiod.push([service(GATEWAY).into()]);
    mesh.expect_refusal();
    mesh.near
        .proxy
        .wait_for_log(&["wrong server identity", SERVER]);

    let deny = policy(
        "foo/deny",
        Scope::Namespace,
        Action::Deny,
        from_principal(CLIENT),
    );
    mesh.cluster
        .istiod
        .push([service(SERVER).into(), deny.into()]);
    mesh.expect_refusal();
    mesh.far.proxy.wait_for_log(&["policy rejection", CLIENT]);
}

#[test]
fn a_peer_that_has_only_tls_12_is_reached_when_that_is_enabled() {
    let mesh = Networks::start("TLSv1_2", &[("TLS12_ENABLED", "true")]);
    let mut flow = mesh.web.reach(VIP, &mesh.httpbin);
    exchange_bulk(&mut flow.client, &mut flow.server, 3_000_000);
}
