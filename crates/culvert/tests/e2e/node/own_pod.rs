//! A node proxy's metrics, over HBONE and as Istio's dashboard reads them.

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::api::workload::Workload;
use culvert_testkit::istiod::resources::{from_principal, pod, policy};

use super::TwoNodes;
use crate::harness::CLIENT;

#[test]
fn metrics_are_scraped_through_a_tunnel_under_the_proxys_own_policies() {
    let mesh = TwoNodes::start();
    let variables = [("POD_NAME", "ztunnel-9"), ("SERVICE_ACCOUNT", "ztunnel-9")];
    let node = mesh.cluster.launch(109, &variables).serve(&[]);
    let ip = node.pod.ipv4();
    let own = Workload {
        native_tunnel: true,
        ..pod("istio-system", "ztunnel-9", &[ip.into()])
    };
    mesh.cluster.istiod.push([own.into()]);
    mesh.cluster.istiod.settle(3);
    node.proxy.wait_for_log(&[r#""listener":"inbound""#]);

    let scraped = mesh.web.call((ip, 15020)).get("/metrics").body;
    let opened = scraped.lines().find(|it| it.starts_with(super::OPENED));
    assert!(opened.is_some_and(|it| it.contains(CLIENT) && it.contains("mutual_tls")));
    for closed in [15000, 15021] {
        mesh.web.call((ip, closed)).expect_nothing();
    }
    let deny = policy(
        "istio-system/deny",
        Scope::Namespace,
        Action::Deny,
        from_principal(CLIENT),
    );
    mesh.cluster.istiod.push([deny.into()]);
    mesh.cluster.istiod.settle(3);
    mesh.web.call((ip, 15020)).expect_nothing();
}

#[test]
fn the_gauges_of_istios_dashboard_follow_pods_and_connections() {
    let mesh = TwoNodes::start();
    let before = mesh.far.metric("process_open_fds", &[]);
    let flows = [(); 20].map(|()| mesh.web.visit(&mesh.httpbin));
    assert!(mesh.far.metric("process_open_fds", &[]) >= before + 15.0);
    assert_eq!(
        mesh.far.metric("istio_tcp_sockets_open", &["destination"]),
        20.0
    );
    assert_eq!(
        mesh.near.metric("istio_tcp_sockets_open", &["source"]),
        20.0
    );
    drop(flows);

    let pods = |name| mesh.far.metric(&format!("workload_manager_{name}"), &[]);
    assert_eq!(
        ["active_proxy_count", "pending_proxy_count"].map(pods),
        [1.0, 0.0]
    );
    mesh.far.session.delete(&mesh.httpbin.workload).unwrap();
    let counts = [
        "active_proxy_count",
        "proxies_started_total",
        "proxies_stopped_total",
    ];
    assert_eq!(counts.map(pods), [0.0, 1.0, 1.0]);
    assert_eq!(mesh.far.metric("tokio_num_workers", &[]), 2.0);
}
