//! Links that fail, and may come back.

use std::thread::sleep;
use std::time::Duration;

use culvert_testkit::netns::Pod;

use super::TwoNodes;
use crate::harness::eventually;
use crate::harness::wire::{End, Wire, converse, fill};

/// Pings that would cut a tunnel within two seconds, if no stream were open.
const QUICK_PINGS: [(&str, &str); 2] = [
    ("CULVERT_PING_INTERVAL", "1s"),
    ("CULVERT_PING_TIMEOUT", "1s"),
];

const OUTAGE: Duration = Duration::from_secs(4);

/// Adds (`-I`) or deletes (`-D`) rules that give `verdict` to tunnels' packets, both ways.
pub(super) fn firewall(pod: &Pod, verb: &str, verdict: &str) {
    for rule in ["INPUT -p tcp --dport 15008", "OUTPUT -p tcp --sport 15008"] {
        let rule = format!("{verb} {rule} -j {verdict}");
        pod.run("iptables", &rule).unwrap();
    }
}

/// Shows that a busy connection and an idle one outlast what `set_cut` does to the server's pod.
fn expect_survival(set_cut: impl Fn(&Pod, bool)) {
    let mesh = TwoNodes::with(&QUICK_PINGS);
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    let [mut idle, mut busy] = [(); 2].map(|()| web.visit(httpbin));
    set_cut(&httpbin.pod, true);
    busy.client.send("asked");
    let sent = fill(&[&busy.server]);
    sleep(OUTAGE);
    set_cut(&httpbin.pod, false);

    web.visit(httpbin);
    busy.server.expect("asked");
    busy.client.expect(vec![0; sent]);
    idle.converse();
}

#[test]
fn connections_outlast_the_loss_of_every_packet() {
    expect_survival(|pod, is_cut| firewall(pod, if is_cut { "-I" } else { "-D" }, "DROP"));
}

#[test]
fn connections_outlast_an_unreachable_host() {
    let verdict = "REJECT --reject-with icmp-host-unreachable";
    expect_survival(|pod, is_cut| firewall(pod, if is_cut { "-I" } else { "-D" }, verdict));
}

#[test]
fn connections_outlast_a_link_that_is_down() {
    expect_survival(|pod, is_cut| {
        let state = if is_cut { "down" } else { "up" };
        pod.run("ip", &format!("link set eth0 {state}")).unwrap();
    });
}

#[test]
fn a_half_closed_plaintext_connection_outlasts_icmp_errors() {
    let mesh = TwoNodes::start();
    let outsider = mesh.cluster.lan.join(3).unwrap();
    let address = mesh.httpbin.address();
    let mut caller = outsider.enter(|| Wire::connect(address));
    let mut application = mesh.httpbin.application.accept();
    converse(&mut caller, &mut application);
    caller.finish();
    application.expect_end(End::Fin);

    let rule = "INPUT -p tcp -j REJECT --reject-with icmp-host-unreachable";
    outsider.run("iptables", &format!("-I {rule}")).unwrap();
    application.send("late");
    sleep(OUTAGE);
    outsider.run("iptables", &format!("-D {rule}")).unwrap();
    caller.expect("late");
}

#[test]
fn a_link_that_stays_cut_resets_both_ends_and_traffic_returns_with_it() {
    let deadlines = [
        ("CULVERT_PEER_TIMEOUT", "3s"),
        ("CULVERT_CONNECT_TIMEOUT", "2s"),
    ];
    let mesh = TwoNodes::with(&[QUICK_PINGS, deadlines].concat());
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    let mut flow = web.visit(httpbin);
    firewall(&httpbin.pod, "-I", "DROP");
    flow.client.send("lost");
    web.expect_refusal_by(httpbin);
    for wire in [&mut flow.client, &mut flow.server] {
        wire.expect_end(End::Reset);
    }
    for node in [&mesh.near, &mesh.far] {
        assert!(node.metric("culvert_limit_hits_total", &[r#"limit="deadline""#]) > 0.0);
    }
    let tunnels = || (mesh.far).metric("culvert_limit_used", &[r#"limit="tunnels""#]);
    eventually("the tunnel to be freed", || {
        (tunnels() == 0.0).then_some(())
    });

    firewall(&httpbin.pod, "-D", "DROP");
    web.visit(httpbin);
}

#[test]
fn a_peer_that_has_forgotten_the_tunnel_is_noticed_at_once() {
    let mesh = TwoNodes::with(&QUICK_PINGS);
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    let mut flow = web.visit(httpbin);
    // This is how a host answers after a reboot.
    let rule = "-I INPUT -p tcp --dport 15008 -j REJECT --reject-with tcp-reset";
    httpbin.pod.run("iptables", rule).unwrap();
    flow.client.expect_end(End::Reset);
}
