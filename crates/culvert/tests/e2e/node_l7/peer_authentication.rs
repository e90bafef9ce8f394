//! A PeerAuthentication that istiod names in a workload and never sends.

use culvert_testkit::kube::PEERS;

use super::{Fixture, Via};
use crate::harness::cluster::PORT;
use crate::harness::{eventually, resource};

const CONVERTED: &str = "foo/converted_peer_authentication_ports";

impl Fixture {
    fn set_modes(&self, mode: &str, port: u16, port_mode: &str) {
        let selector = "selector: {matchLabels: {app: httpbin}}";
        let ports = format!("portLevelMtls: {{'{port}': {{mode: {port_mode}}}}}");
        let spec = format!("{{{selector}, mtls: {{mode: {mode}}}, {ports}}}");
        (self.kube).apply(&resource("PeerAuthentication", "ports", &spec));
    }

    #[track_caller]
    fn plaintext_becomes(&self, status: Option<u16>) {
        eventually(&format!("{status:?} in plaintext"), || {
            (self.attempt(Via::Plaintext, "/", None) == status).then_some(())
        });
    }
}

#[test]
fn without_the_watch_it_is_taken_as_strict_and_mtls_callers_never_notice() {
    let fixture = Fixture::new();
    // A caller that had to wait at all would be refused.
    let process = fixture
        .cluster
        .launch(101, &[("CULVERT_WORKLOAD_WAIT", "0s")]);
    let node = process.serve(&[&fixture.web, &fixture.httpbin]);
    fixture.becomes("/", None, Some(200));
    let mut open = fixture.web.visit(&fixture.httpbin);
    fixture.name_policies(&[CONVERTED]);
    fixture.cluster.istiod.settle(1);
    fixture.web.visit(&fixture.httpbin);
    assert_eq!(fixture.attempt(Via::Plaintext, "/", None), None);

    node.proxy.wait_for_log(&[CONVERTED, "STRICT"]);
    fixture.wait_for_closed(&node, 1);
    open.converse();
    fixture.web.visit(&fixture.httpbin);
    assert_eq!(fixture.attempt(Via::Plaintext, "/", None), None);
}

#[test]
fn with_the_watch_it_is_enforced_as_written() {
    let fixture = Fixture::new();
    (fixture.kube).apply(
        "{kind: PeerAuthentication, metadata: {namespace: istio-system, name: mesh}, spec: {mtls: {mode: STRICT}}}",
    );
    fixture.set_modes("PERMISSIVE", PORT + 1, "STRICT");
    fixture.name_policies(&[CONVERTED]);
    let node = fixture.node();
    fixture.expect("/", None, [200; 3]);

    for (mode, port, port_mode, status) in [
        ("PERMISSIVE", PORT, "STRICT", None),
        ("UNSET", PORT, "PERMISSIVE", Some(200)),
        ("UNSET", PORT + 1, "PERMISSIVE", None),
    ] {
        fixture.set_modes(mode, port, port_mode);
        fixture.plaintext_becomes(status);
        fixture.web.visit(&fixture.httpbin);
        fixture.wait_for_closed(&node, 0);
    }
    fixture.kube.delete(PEERS, "foo/ports");
    fixture.wait_for_closed(&node, 1);
}
