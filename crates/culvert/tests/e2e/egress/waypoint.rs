//! The gateway as a waypoint under istiod, behind a node proxy.

use std::fs;
use std::net::IpAddr;

use culvert_testkit::api::workload::{Mode, Service, TunnelProtocol, Workload};
use culvert_testkit::istiod::resources::{behind, pod, service, waypoint};
use culvert_testkit::netns::NameServer;
use tempfile::TempDir;

use super::{HOST, OPENED, PORT, Running, arrive, for_entry, hello, only, policy};
use crate::harness::CLIENT;
use crate::harness::cluster::{AppPod, Cluster, ConnectionEnds};
use crate::harness::kube::Kube;
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::client_hello;
use crate::harness::wire::{Application, End};

/// A ServiceEntry with DNS resolution as istiod sends it: a service, and a workload known by name.
fn bound(name: &str, host: &str, vip: IpAddr, gateway: &Service) -> (Service, Workload) {
    let service = Service {
        hostname: host.to_owned(),
        waypoint: Some(waypoint(gateway)),
        ..service("shop", name, vip, PORT, PORT)
    };
    let endpoint = Workload {
        hostname: host.to_owned(),
        tunnel_protocol: TunnelProtocol::None.into(),
        ..pod("shop", name, &[])
    };
    let endpoint = behind(&service, endpoint);
    (service, endpoint)
}

#[test]
fn it_serves_the_entries_that_istiod_binds_to_it() {
    let cluster = Cluster::new();
    let (web, stranger) = (
        cluster.member("shop", "web", 1),
        cluster.member("sandbox", "default", 3),
    );
    let [own, outside] = [2, 20].map(|host| cluster.lan.join(host).unwrap());
    let host = outside.enter(|| Application::bind((HOST, PORT)));
    let names = NameServer::start(&cluster.lan.gateway).unwrap();
    for name in ["orders.example.com", "users.db.example.com", "example.org"] {
        names.set(name, &[HOST], 300);
    }

    let [front, exact, any] = [1, 2, 3].map(|last| IpAddr::from([198, 51, 100, last]));
    let front = service("shop", "egress", front, 15008, 15008);
    let replica = behind(&front, pod("shop", "egress", &[own.ipv4().into()]));
    let orders = bound("orders", "orders.example.com", exact, &front);
    let databases = bound("databases", "*.db.example.com", any, &front);
    cluster.istiod.push([front.clone().into(), replica.into()]);
    for (service, endpoint) in [orders.clone(), databases] {
        cluster.istiod.push([service.into(), endpoint.into()]);
    }

    let dir = TempDir::new().unwrap();
    let config = "version: 1\npolicies: policy.yaml\negress: {nameservers: [192.0.2.254]}\ngateway: {name: egress}";
    let rules = policy(
        "orders",
        &format!("{}, {}", for_entry("orders"), only(CLIENT)),
    );
    fs::write(dir.path().join("gateway.yaml"), config).unwrap();
    fs::write(dir.path().join("policy.yaml"), rules).unwrap();
    let mut command = cluster.command();
    command.arg("--config").arg(dir.path().join("gateway.yaml"));
    command.envs([
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", "shop/egress/egress"),
    ]);
    let gateway = Running::start(&own, command);
    let _node = cluster.node(101, &[&web, &stranger]);

    let call = |member: &AppPod, vip, first: &[u8]| {
        let mut client = member.call((vip, PORT));
        client.offer(first);
        client
    };
    let reach = |member, vip, first: &[u8]| {
        let mut client = call(member, vip, first);
        let server = arrive(&mut client, first, &host);
        ConnectionEnds { client, server }
    };
    let (to_orders, mut to_users) = (
        reach(&web, exact, b""),
        reach(&stranger, any, &hello("users")),
    );
    assert_eq!([to_orders.source(), to_users.source()], [own.ipv4(); 2]);
    assert_eq!(
        gateway.metric(
            OPENED,
            &[r#"destination_service="orders.example.com""#, CLIENT]
        ),
        1.0
    );

    // A range, whose connections go to the address that was dialled.
    let (mut range, _) = bound("range", "range.example.com", HOST, &front);
    range.addresses[0].length = Some(28);
    range.load_balancing.get_or_insert_default().mode = Mode::Passthrough.into();
    cluster.istiod.push([range.into()]);
    cluster.istiod.settle(2);
    assert_eq!(reach(&web, HOST, b"").source(), own.ipv4());

    let before = gateway.syns();
    call(&stranger, exact, b"").expect_nothing();
    call(&web, any, &client_hello("example.org")).expect_nothing();
    assert_eq!(gateway.syns(), before);
    gateway.wait_for_log(&["policy rejection", "orders.example.com"]);

    cluster.istiod.remove("shop/orders.example.com");
    to_orders.expect_cut();
    to_users.converse();
}

#[test]
fn it_follows_policies_in_kubernetes_and_lets_nobody_through_until_it_has_them() {
    let cluster = Cluster::new();
    let (web, kube) = (cluster.member("shop", "web", 1), Kube::start(&cluster));
    let [own, outside] = [2, 20].map(|host| cluster.lan.join(host).unwrap());
    let host = outside.enter(|| Application::bind((HOST, PORT)));
    let [front, vip] = [1, 2].map(|last| IpAddr::from([198, 51, 100, last]));
    let front = service("shop", "egress", front, 15008, 15008);
    let replica = behind(&front, pod("shop", "egress", &[own.ipv4().into()]));
    let (orders, mut endpoint) = bound("orders", "orders.example.com", vip, &front);
    (endpoint.hostname, endpoint.addresses) = (String::new(), pod("", "", &[HOST]).addresses);
    let mesh = [front.into(), replica.into(), orders.into(), endpoint.into()];
    cluster.istiod.push(mesh);
    kube.label(2, "shop", "egress", "{}");
    kube.refuse(|_| Some(503));

    let dir = TempDir::new().unwrap();
    let config = dir.path().join("gateway.yaml");
    fs::write(&config, "version: 1\ngateway: {name: egress}").unwrap();
    let mut command = cluster.command();
    command.arg("--config").arg(config).envs(kube.variables());
    command.envs([
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", "shop/egress/egress"),
        ("NODE_NAME", "node-2"),
        ("CULVERT_WORKLOAD_WAIT", "2s"),
    ]);
    let gateway = own.enter(|| Proxy::spawn(&mut command));
    let _node = cluster.node(101, &[&web]);

    web.call((vip, PORT)).expect_nothing();
    gateway.wait_for_log(&["has not sent", "Kubernetes API"]);
    host.expect_no_connection();
    kube.relent();
    gateway.wait_for_log(&["watching again", "pods"]);
    arrive(&mut web.call((vip, PORT)), b"", &host);

    // A policy that cannot be read closes only what it names.
    let unreadable = |name: &str, target: &str| {
        let rule = "{when: [{key: 'experimental.envoy.filters.a.b[c]', values: [d]}]}";
        kube.apply(&format!(
            "{{kind: AuthorizationPolicy, metadata: {{namespace: shop, name: {name}}}, \
             spec: {{{target}, rules: [{rule}]}}}}"
        ));
    };
    unreadable("service", "targetRefs: [{kind: Service, name: web}]");
    unreadable("users", &for_entry("users"));
    gateway.wait_for_log(&["shop/users", "its ServiceEntry refuses every caller"]);
    own.enter(|| gateway.wait_for_metric("culvert_failed_closed_workloads", &[], 1.0));
    let mut flow = web.call((vip, PORT));
    let mut arrived = arrive(&mut flow, b"", &host);
    unreadable("orders", &for_entry("orders"));
    arrived.expect_end(End::Reset);
    assert!(
        gateway
            .logged(&["the workloads that it selects"])
            .is_empty()
    );
}
