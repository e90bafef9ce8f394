//! Request metrics on a node, as a real Prometheus reads them.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use culvert_testkit::api::workload::{AppProtocol, Workload};
use culvert_testkit::istiod::resources::{behind, service, waypoint};
use serde_json::Value;
use tempfile::TempDir;

use super::TwoNodes;
use crate::harness::cluster::{AppPod, NodeProcess, PORT, VIP, api};
use crate::harness::eventually;
use crate::harness::wire::Wire;

const ON: &[(&str, &str)] = &[("CULVERT_HTTP_METRICS", "true")];

/// Scrapes one node proxy, from inside its network namespace.
struct Prometheus<'a> {
    node: &'a NodeProcess,
    child: Child,
    _dir: TempDir,
}

impl<'a> Prometheus<'a> {
    fn beside(node: &'a NodeProcess) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = "global: {scrape_interval: 250ms}\n\
            scrape_configs: [{job_name: node, static_configs: [targets: ['127.0.0.1:15020']]}]";
        std::fs::write(dir.path().join("prometheus.yml"), config).unwrap();
        let mut command = Command::new("prometheus");
        command
            .arg("--web.listen-address=127.0.0.1:9090")
            .current_dir(dir.path())
            .stderr(Stdio::null());
        let child = node.pod.enter(|| command.spawn().unwrap());
        let prometheus = Self {
            node,
            child,
            _dir: dir,
        };
        eventually("Prometheus to be ready", || {
            let connect = || std::net::TcpStream::connect(("127.0.0.1", 9090));
            node.pod.enter(connect).ok()?;
            (node.get(9090, "/-/ready").status() == 200).then_some(())
        });
        prometheus
    }

    fn values(&self, query: &str) -> Vec<f64> {
        let escaped = String::from_iter(query.bytes().map(|byte| format!("%{byte:02X}")));
        let path = format!("/api/v1/query?query={escaped}");
        let answer: Value = serde_json::from_str(&self.node.get(9090, &path).body).unwrap();
        let results = answer["data"]["result"].as_array();
        let results = results.unwrap_or_else(|| panic!("{query}: {answer}"));
        let value = |result: &Value| result["value"][1].as_str().unwrap().parse().unwrap();
        results.iter().map(value).collect()
    }

    fn wait_for(&self, query: &str, value: f64) {
        eventually(query, || (self.values(query) == [value]).then_some(()));
    }
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A request of 300 bytes, and after 6 ms or more a response of 2,000.
fn exchange(client: &mut Wire, server: &mut Wire, status: u16) {
    let sized = |start: &str, size: usize| {
        let head = |length: usize| format!("{start}\r\nContent-Length: {length:04}\r\n\r\n");
        let length = size - head(0).len();
        head(length) + &"x".repeat(length)
    };
    client.send(sized("POST / HTTP/1.1\r\nHost: elsewhere.example", 300));
    server.message();
    sleep(Duration::from_millis(6));
    server.send(sized(&format!("HTTP/1.1 {status} Status"), 2000));
    client.message();
}

/// Calls `server` once for each of `statuses`, on one connection.
fn call(client: &AppPod, server: &AppPod, statuses: &[u16]) {
    let (mut client, mut server) = (client.call(VIP), server.application.accept());
    for &status in statuses {
        exchange(&mut client, &mut server, status);
    }
}

#[test]
fn prometheus_gives_the_volume_the_success_rate_and_the_quantiles_of_a_known_load() {
    let mesh = TwoNodes::with(ON);
    let (web, httpbin, istiod) = (&mesh.web, &mesh.httpbin, &mesh.cluster.istiod);
    istiod.push([httpbin.behind_api(), api().into()]);
    istiod.settle(2);
    let prometheus = Prometheus::beside(&mesh.far);
    // A series must have been scraped before its growth shows.
    call(web, httpbin, &[200, 404, 503]);
    prometheus.wait_for("sum(istio_requests_total)", 3.0);
    for _ in 0..10 {
        call(web, httpbin, &[200, 200, 404, 503]);
    }
    prometheus.wait_for("sum(istio_requests_total)", 43.0);

    for selector in [
        r#"destination_service="api.foo.svc.cluster.local", source_workload="web""#,
        r#"destination_workload="httpbin", destination_workload_namespace="foo", source_workload_namespace="shop""#,
    ] {
        let grown = |name: &str, more: &str| {
            let series = format!(
                r#"{name}{{reporter="destination", connection_security_policy="mutual_tls", {selector}{more}}}"#
            );
            format!("({series} - min_over_time({series}[5m]))")
        };
        let total = |name, more| format!("sum{}", grown(name, more));
        let median = |name| format!("histogram_quantile(0.5, sum by (le) {})", grown(name, ""));
        let requests = total("istio_requests_total", "");
        let successes = total("istio_requests_total", r#", response_code!~"5.*""#);
        for (query, expected) in [
            (requests.clone(), 40.0),
            (format!("{successes} / {requests}"), 0.75),
            (total("istio_request_bytes_sum", ""), 40.0 * 300.0),
            (total("istio_response_bytes_sum", ""), 40.0 * 2000.0),
            // The middles of the buckets that they fall in.
            (median("istio_request_bytes_bucket"), 375.0),
            (median("istio_response_bytes_bucket"), 1750.0),
            (total("istio_request_duration_milliseconds_count", ""), 40.0),
            (
                total("istio_request_duration_milliseconds_bucket", r#", le="5""#),
                0.0,
            ),
        ] {
            assert_eq!(prometheus.values(&query), [expected], "{query}");
        }
    }

    let dashboard = include_str!("../../../../../deploy/grafana/culvert.json");
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let panel = |title: &str| {
        let mut panels = dashboard["panels"].as_array().unwrap().iter();
        let targets = panels.find(|it| it["title"] == title).unwrap()["targets"].as_array();
        let queries = targets
            .unwrap()
            .iter()
            .map(|it| it["expr"].as_str().unwrap());
        let filled = queries.map(|it| {
            it.replace("$instance", ".*")
                .replace("$__rate_interval", "5m")
        });
        Vec::from_iter(filled.flat_map(|query| prometheus.values(&query)))
    };
    assert_eq!(panel("Requests").len(), 3);
    // `rate` extrapolates each series to the start of its window in its own way.
    assert!(matches!(panel("Success rate")[..], [0.7..0.8]));
    assert!(matches!(panel("Request duration")[..], [(5.0..), (5.0..)]));
    let sizes = panel("Request and response sizes")
        .into_iter()
        .map(f64::round);
    assert_eq!(Vec::from_iter(sizes), [375.0, 1750.0]);
    assert!(panel("gRPC errors and cut requests").is_empty());
    assert!(matches!(panel("Connections not followed")[..], [0.0, ..]));
}

#[test]
fn a_port_declared_tcp_and_a_call_from_the_waypoint_are_not_observed() {
    let mesh = TwoNodes::with(ON);
    let (web, httpbin, istiod) = (&mesh.web, &mesh.httpbin, &mesh.cluster.istiod);
    let mut connections = 0.0;
    let mut counted_after_a_call = || {
        istiod.settle(2);
        let (mut client, mut server) = (web.call(httpbin.address()), httpbin.application.accept());
        exchange(&mut client, &mut server, 200);
        drop((client, server));
        connections += 1.0;
        eventually("the connection to close", || {
            let closed = mesh.far.metric("istio_tcp_connections_closed_total", &[]);
            (closed == connections).then_some(())
        });
        mesh.far.metric("istio_requests_total", &[])
    };
    istiod.push([httpbin.behind_api()]);
    for (protocol, total) in [
        (AppProtocol::Tcp, 0.0),
        (AppProtocol::Tls, 0.0),
        (AppProtocol::Http11, 1.0),
    ] {
        let mut service = api();
        service.ports[0].app_protocol = protocol.into();
        istiod.push([service.into()]);
        assert_eq!(counted_after_a_call(), total, "{protocol:?}");
    }

    // `web` becomes the waypoint of the service.
    let gateway = service("shop", "waypoint", [198, 51, 100, 2].into(), 15008, PORT);
    let endpoint: Workload = behind(&gateway, web.workload.clone());
    let mut service = api();
    service.waypoint = Some(waypoint(&gateway));
    istiod.push([gateway.into(), endpoint.into(), service.into()]);
    assert_eq!(counted_after_a_call(), 1.0);
}
