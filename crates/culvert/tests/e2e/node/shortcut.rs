//! Two pods of one node. Each test runs with the shortcut, and again through the tunnel.

use std::io::ErrorKind::WouldBlock;
use std::thread::sleep;
use std::time::Duration;

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::istiod::resources::{from_principal, policy};

use super::outages::firewall;
use crate::harness::cluster::{AppPod, Cluster, ConnectionEnds, Node, PORT};
use crate::harness::wire::{End, exchange_bulk, fill};
use crate::harness::{CLIENT, eventually, pattern};

const SHORTCUTS: &str = "culvert_shortcut_connections_total";
const BULK: usize = 8 << 20;

struct OneNode {
    node: Node,
    has_shortcut: bool,
    variables: Vec<(&'static str, &'static str)>,
    web: AppPod,
    httpbin: AppPod,
    cluster: Cluster,
}

impl OneNode {
    fn launch(&self, host: u8) -> Node {
        (self.cluster.launch(host, &self.variables)).serve(&[&self.web, &self.httpbin])
    }

    fn visit(&self) -> ConnectionEnds {
        self.web.visit(&self.httpbin)
    }

    /// The bytes that have crossed the server's interface, either way.
    fn bytes_on_the_link(&self) -> usize {
        let read = || std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let table = self.httpbin.pod.enter(read);
        let row = table.lines().find_map(|it| it.trim().strip_prefix("eth0:"));
        let fields = Vec::from_iter(row.unwrap().split_whitespace());
        fields[0].parse::<usize>().unwrap() + fields[8].parse::<usize>().unwrap()
    }
}

fn both_ways(variables: &[(&'static str, &'static str)], test: impl Fn(OneNode)) {
    for has_shortcut in [true, false] {
        println!("shortcut: {has_shortcut}");
        let cluster = Cluster::new();
        let web = cluster.member("shop", "web", 1);
        let httpbin = cluster.member("foo", "httpbin", 2);
        let mut variables = variables.to_vec();
        // Every worker is in use, and the two pods' listeners are on different ones.
        variables.extend([
            ("ZTUNNEL_WORKER_THREADS", "4"),
            ("ZTUNNEL_CPU_LIMIT", "8"),
            ("NODE_NAME", "node-101"),
        ]);
        variables.extend((!has_shortcut).then_some(("CULVERT_SHORTCUT", "false")));
        test(OneNode {
            node: cluster.launch(101, &variables).serve(&[&web, &httpbin]),
            has_shortcut,
            variables,
            web,
            httpbin,
            cluster,
        });
    }
}

#[test]
fn the_payload_stays_off_the_link_and_is_counted_all_the_same() {
    both_ways(&[], |it| {
        let mut flows = Vec::from_iter((0..7).map(|_| it.visit()));
        flows.push((it.web).reach((it.httpbin.pod.ipv6(), PORT), &it.httpbin));
        for flow in &mut flows {
            exchange_bulk(&mut flow.client, &mut flow.server, BULK);
        }
        assert_eq!(flows[0].source(), it.web.pod.ipv4());
        assert_eq!(flows[7].source(), it.web.pod.ipv6());

        let (crossed, shortcuts) = (it.bytes_on_the_link(), it.node.metric(SHORTCUTS, &[]));
        match it.has_shortcut {
            true => assert!(
                crossed < 100_000 && shortcuts == 8.0,
                "{crossed} {shortcuts}"
            ),
            false => assert!(crossed > 16 * BULK && shortcuts == 0.0),
        }
        for name in [
            "istio_tcp_sent_bytes_total",
            "istio_tcp_received_bytes_total",
        ] {
            for reporter in [r#"reporter="source""#, r#"reporter="destination""#] {
                let labels = [
                    reporter,
                    r#"source_principal="spiffe://cluster.local/ns/shop/sa/web""#,
                    r#"connection_security_policy="mutual_tls""#,
                ];
                eventually("every byte to be counted", || {
                    (it.node.metric(name, &labels) == 8.0 * (BULK + 5) as f64).then_some(())
                });
            }
        }
    });
}

#[test]
fn ends_and_resets_arrive_as_they_were_sent() {
    both_ways(&[], |it| {
        for server_acts in [false, true] {
            let ends = || match it.visit() {
                flow if server_acts => (flow.server, flow.client),
                flow => (flow.client, flow.server),
            };
            let (mut first, mut second) = ends();
            let sent = fill(&[&first]);
            first.finish();
            second.expect(vec![0; sent]);
            second.expect_end(End::Fin);
            second.send("answer");
            first.expect("answer");

            let (mut cut, mut other) = ends();
            exchange_bulk(&mut cut, &mut other, BULK);
            cut.reset();
            other.expect_end(End::Reset);
        }
    });
}

#[test]
fn a_connection_ends_with_either_pod() {
    for client_leaves in [true, false] {
        both_ways(&[], |it| {
            let flow = it.visit();
            let pod = if client_leaves { &it.web } else { &it.httpbin };
            it.node.session.delete(&pod.workload).unwrap();
            flow.expect_cut();
        });
    }
}

#[test]
fn a_firewall_that_stops_the_tunnel_stops_the_payload() {
    both_ways(
        &[
            ("CULVERT_PING_INTERVAL", "1s"),
            ("RUST_LOG", "info,tunnel=debug"),
        ],
        |it| {
            let mut flow = it.visit();
            firewall(&it.httpbin.pod, "-I", "DROP");
            it.node.proxy.wait_for_log(&["the peer is silent"]);
            flow.client.send("held");
            sleep(Duration::from_millis(300));
            let server = flow.server.stream();
            server.set_nonblocking(true).unwrap();
            assert_eq!(server.peek(&mut [0]).unwrap_err().kind(), WouldBlock);
            server.set_nonblocking(false).unwrap();

            firewall(&it.httpbin.pod, "-D", "DROP");
            flow.server.expect("held");
            flow.converse();
        },
    );
}

#[test]
fn bytes_that_wait_for_both_readers_outlast_an_upgrade_in_order() {
    both_ways(&[("CONNECTION_TERMINATION_DEADLINE", "10m")], |mut it| {
        let ConnectionEnds { client, server } = &mut it.visit();
        let bytes = pattern(8 * BULK, 1);
        std::thread::scope(|scope| {
            for wire in [&*client, &*server] {
                let (mut stream, bytes) = (wire.stream().try_clone().unwrap(), &bytes);
                scope.spawn(move || std::io::Write::write_all(&mut stream, bytes).unwrap());
            }
            eventually("the proxy to hold bytes for both", || {
                let held = it
                    .node
                    .metric("culvert_limit_used", &[r#"limit="buffered_bytes""#]);
                (held >= f64::from(32 << 10)).then_some(())
            });
            let new = it.launch(102);
            let mut old = std::mem::replace(&mut it.node, new);
            old.proxy.terminate();
            assert!(old.process.proxy.wait_for_exit().success());
            client.expect(&bytes);
            server.expect(&bytes);
        });
        it.visit();
        assert_eq!(it.node.metric(SHORTCUTS, &[]), f64::from(it.has_shortcut));
    });
}

#[test]
fn pods_of_two_proxies_use_the_tunnel_whatever_node_they_name() {
    let mesh = super::TwoNodes::start();
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    assert_eq!(web.workload.node, httpbin.workload.node);
    web.visit(httpbin);
    assert_eq!(mesh.near.metric(SHORTCUTS, &[]), 0.0);
}

#[test]
fn a_new_policy_cuts_the_flow_that_it_denies() {
    both_ways(&[], |it| {
        let (mut denied, mut other) = (it.visit(), it.httpbin.visit(&it.web));
        exchange_bulk(&mut denied.client, &mut denied.server, BULK);
        let callers = from_principal(CLIENT);
        let deny = policy("foo/deny", Scope::Namespace, Action::Deny, callers);
        it.cluster.istiod.push([deny.into()]);
        denied.expect_cut();
        other.converse();
        it.web.expect_refusal_by(&it.httpbin);
    });
}

#[test]
fn requests_are_seen_between_bodies_that_are_large_enough_to_splice() {
    both_ways(&[("CULVERT_HTTP_METRICS", "true")], |it| {
        let client = &mut it.web.call(it.httpbin.address());
        let server = &mut it.httpbin.application.accept();
        let length = format!("content-length: {BULK}\r\n\r\n");
        let request = format!("POST / HTTP/1.1\r\nhost: httpbin\r\n{length}");
        let response = format!("HTTP/1.1 200 OK\r\n{length}");
        for _ in 0..3 {
            client.send(&request);
            server.expect(&request);
            server.send(&response);
            client.expect(&response);
            exchange_bulk(client, server, BULK);
        }
        eventually("every request to be counted", || {
            let answered = [r#"response_code="200""#];
            (it.node.metric("istio_requests_total", &answered) == 3.0).then_some(())
        });
    });
}
