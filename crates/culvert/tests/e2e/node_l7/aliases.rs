//! Trust domain aliases change what rules match, and not whose handshake a node proxy accepts.

use std::net::TcpStream;

use serde_json::json;

use super::{Fixture, WEB};
use crate::harness::authorization;
use crate::harness::tunnel::{Certificate, Tunnel};

#[test]
fn a_caller_in_an_alias_of_the_trust_domain_is_refused() {
    let fixture = Fixture::new();
    let aliased = WEB.replace("cluster.local", "old.test");
    fixture.kube.apply_json(json!({
        "kind": "ConfigMap",
        "metadata": {"namespace": "istio-system", "name": "istio"},
        "data": {"mesh": "trustDomainAliases: [old.test]"},
    }));
    let rule = format!(
        "{{from: [{{source: {{principals: [{aliased}]}}}}], to: [{{operation: {{paths: [/old]}}}}]}}"
    );
    (fixture.kube).apply(&authorization(
        "old",
        &format!("{{action: DENY, rules: [{rule}]}}"),
    ));
    let node = fixture.node();
    // The alias is in force.
    fixture.becomes("/old", None, Some(403));

    let is_admitted = |identity: &str| {
        let issued = (fixture.cluster.ca).issue_for_names(&[&format!("spiffe://{identity}")]);
        let certificate = Certificate {
            chain: issued.certificate,
            key: issued.key.to_string(),
        };
        let target = fixture.httpbin.address();
        let dial = || TcpStream::connect((target.ip(), 15008)).unwrap();
        Tunnel::open(fixture.outsider.enter(dial), Some(&certificate), None)
            .is_ok_and(|tunnel| tunnel.connect(target, b"").is_ok())
    };
    assert!(is_admitted(WEB));
    assert!(!is_admitted(&aliased));
    (node.proxy).wait_for_log(&[&aliased, "is not in the trust domain"]);
}
