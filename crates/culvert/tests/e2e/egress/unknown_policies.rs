//! A gateway's ServiceEntries whose policies the watch on the Kubernetes API cannot supply.

use std::fs;
use std::net::IpAddr;

use culvert_testkit::api::workload::{Service, TunnelProtocol, Workload};
use culvert_testkit::istiod::resources::{behind, pod, service, waypoint};
use culvert_testkit::kube::AUTHORIZATIONS;
use culvert_testkit::netns::Pod;
use serde_json::json;
use tempfile::TempDir;

use super::{HOST, PORT, arrive};
use crate::harness::cluster::{AppPod, Cluster, ConnectionEnds, Node};
use crate::harness::kube::Kube;
use crate::harness::proxy::Proxy;
use crate::harness::wire::Application;

const ORDERS: [u8; 4] = [198, 51, 100, 2];
const USERS: [u8; 4] = [198, 51, 100, 3];

/// The gateway `shop/egress` with the entry `shop/orders`, and a caller behind a node proxy.
struct Fixture {
    gateway: Proxy,
    _node: Node,
    web: AppPod,
    own: Pod,
    host: Application,
    _outside: Pod,
    _dir: TempDir,
    kube: Kube,
    cluster: Cluster,
}

fn front() -> Service {
    service("shop", "egress", [198, 51, 100, 1].into(), 15008, 15008)
}

fn bind(cluster: &Cluster, namespace: &str, name: &str, vip: [u8; 4]) {
    let entry = Service {
        hostname: format!("{name}.example.com"),
        waypoint: Some(waypoint(&front())),
        ..service(namespace, name, vip.into(), PORT, PORT)
    };
    let endpoint = Workload {
        tunnel_protocol: TunnelProtocol::None.into(),
        ..pod(namespace, name, &[HOST])
    };
    (cluster.istiod).push([behind(&entry, endpoint).into(), entry.into()]);
}

impl Fixture {
    fn new() -> Self {
        let cluster = Cluster::new();
        let (web, kube) = (cluster.member("shop", "web", 1), Kube::start(&cluster));
        let [own, outside] = [2, 20].map(|host| cluster.lan.join(host).unwrap());
        let replica = behind(&front(), pod("shop", "egress", &[own.ipv4().into()]));
        cluster.istiod.push([front().into(), replica.into()]);
        bind(&cluster, "shop", "orders", ORDERS);
        kube.label(2, "shop", "egress", "{}");

        let dir = TempDir::new().unwrap();
        let config = dir.path().join("gateway.yaml");
        fs::write(&config, "version: 1\ngateway: {name: egress}").unwrap();
        let mut command = cluster.command();
        command.arg("--config").arg(config).envs(kube.variables());
        command.envs([
            ("PROXY_MODE", "dedicated"),
            ("PROXY_WORKLOAD_INFO", "shop/egress/egress"),
            ("NODE_NAME", "node-2"),
        ]);
        let gateway = own.enter(|| Proxy::start(&mut command));
        Self {
            gateway,
            _node: cluster.node(101, &[&web]),
            host: outside.enter(|| Application::bind((HOST, PORT))),
            _outside: outside,
            _dir: dir,
            web,
            own,
            kube,
            cluster,
        }
    }

    #[track_caller]
    fn reach(&self, vip: [u8; 4]) -> ConnectionEnds {
        let mut client = self.web.call((IpAddr::from(vip), PORT));
        let server = arrive(&mut client, b"", &self.host);
        ConnectionEnds { client, server }
    }

    #[track_caller]
    fn expect_refusal(&self, vip: [u8; 4], reason: &str) {
        self.web.call((IpAddr::from(vip), PORT)).expect_nothing();
        self.gateway.wait_for_log(&["policy rejection", reason]);
        self.host.expect_no_connection();
    }

    fn wait_for_closed(&self, count: f64) {
        let name = "culvert_failed_closed_workloads";
        (self.own).enter(|| self.gateway.wait_for_metric(name, &[], count));
    }
}

#[test]
fn an_entry_that_is_newer_than_a_lost_watch_refuses_everybody() {
    let fixture = Fixture::new();
    let mut old = fixture.reach(ORDERS);
    fixture.kube.refuse(|_| Some(503));
    fixture.kube.stall_watches();
    bind(&fixture.cluster, "team", "users", USERS);
    fixture.cluster.istiod.settle(2);
    fixture.wait_for_closed(1.0);
    fixture.expect_refusal(USERS, "newer-than-the-watch");
    old.converse();

    fixture.kube.relent();
    fixture.wait_for_closed(0.0);
    fixture.reach(USERS);
}

#[test]
fn a_namespace_with_too_much_policy_loses_only_its_own_entries() {
    let fixture = Fixture::new();
    bind(&fixture.cluster, "team", "users", USERS);
    fixture.cluster.istiod.settle(2);
    let (mut orders, users) = (fixture.reach(ORDERS), fixture.reach(USERS));
    let rules = json!([{"to": [{"operation": {"paths": [format!("/{}", "a".repeat(1 << 20))]}}]}]);
    let names = Vec::from_iter((0..33).map(|index| format!("large-{index}")));
    for name in &names {
        fixture.kube.apply_json(json!({
            "kind": "AuthorizationPolicy",
            "metadata": {"namespace": "team", "name": name},
            "spec": {"rules": rules},
        }));
    }
    fixture.wait_for_closed(1.0);
    users.expect_cut();
    fixture.expect_refusal(USERS, "too-large-to-hold");
    orders.converse();

    for name in &names {
        fixture.kube.delete(AUTHORIZATIONS, &format!("team/{name}"));
    }
    fixture.wait_for_closed(0.0);
    fixture.reach(USERS);
}
