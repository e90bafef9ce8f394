//! Subscribing, acknowledging and reconnecting.

use std::net::Ipv4Addr;
use std::sync::Arc;

use culvert_control::istiod::{Endpoint, Roots, Token};
use culvert_istio_api::security::{self, Action, Match, Scope};
use culvert_istio_api::workload::{self, Workload};
use culvert_testkit::certs::TestCa;
use culvert_testkit::istiod::Istiod;
use culvert_testkit::istiod::resources::{Resource, pod, policy};

use super::{Client, ip};
use crate::istiod::endpoint;

fn named(name: &str) -> Resource {
    pod("shop", name, &[ip("10.0.0.1")]).into()
}

/// The next workloads, as `+NAME` and `-NAME`.
fn changes(client: &mut Client) -> Vec<String> {
    let (workloads, _, removed) = client.addresses();
    let added = workloads.iter().map(|it| format!("+{}", it.name));
    let removed = (removed.iter()).map(|uid| uid.replace("Kubernetes//Pod/shop/", "-"));
    added.chain(removed).collect()
}

#[test]
fn subscribes_to_both_types_and_passes_on_even_an_empty_response() {
    let (mut client, istiod) = Client::of([]);
    assert!(changes(&mut client).is_empty());
    assert_eq!(client.policies(), (vec![], vec![], vec![]));
    istiod.push([named("a")]);
    assert_eq!(changes(&mut client), ["+a"]);
    istiod.remove(&named("a").name);
    assert_eq!(changes(&mut client), ["-a"]);
    istiod.settle(1);

    let record = istiod.record();
    assert_eq!((record.calls.len(), record.nacks.len()), (1, 0));
    assert_eq!(record.calls[0]["clusterid"], "east");
    let types = Vec::from_iter(record.subscriptions.iter().map(|it| &it.type_url));
    assert_eq!(types, [workload::TYPE_URL, security::TYPE_URL]);
    let node = record.subscriptions[0].node.clone().unwrap();
    assert!(node.id.starts_with("ztunnel~10.0.0.1~"));
    assert_eq!(node.metadata.unwrap().fields["NODE_NAME"], "n1".into());

    let health = client.health.borrow();
    assert!(health.connected && health.terminations.is_empty());
    assert_eq!(health.messages[workload::TYPE_URL], 3);
    assert!(health.bytes[workload::TYPE_URL] > health.bytes[security::TYPE_URL]);
}

#[test]
fn a_new_stream_gets_only_what_changed_or_was_rejected() {
    let bad = |name| Workload {
        status: 9,
        ..pod("shop", name, &[])
    };
    let rules = policy("shop/p", Scope::Namespace, Action::Deny, Match::default());
    let (mut client, istiod) =
        Client::of(["same", "changed", "gone"].map(named).into_iter().chain([
            bad("bad").into(),
            bad("bad-gone").into(),
            rules.into(),
        ]));
    assert_eq!(changes(&mut client).len(), 5);
    client.policies();
    istiod.settle(1);

    istiod.stop();
    let moved = pod("shop", "changed", &[ip("10.0.0.2")]);
    istiod.push([moved.into(), named("new")]);
    for name in [&named("gone").name, &named("bad-gone").name, "shop/p"] {
        istiod.remove(name);
    }
    client.wait_for_end("ConnectionError");
    istiod.resume();
    let mut changed = changes(&mut client);
    changed.sort();
    assert_eq!(changed, ["+bad", "+changed", "+new", "-bad-gone", "-gone"]);
    assert_eq!(client.policies().2, ["shop/p"]);
}

#[test]
fn a_new_version_with_the_same_content_is_recorded_but_not_passed_on() {
    let (mut client, istiod) = Client::of([named("a")]);
    assert_eq!(changes(&mut client), ["+a"]);
    client.policies();
    istiod.push([named("a"), named("b")]);
    assert_eq!(changes(&mut client), ["+b"]);

    istiod.recycle_streams();
    assert!(changes(&mut client).is_empty());
    client.policies();
    let listed = &istiod.record().subscriptions[2].initial_resource_versions;
    assert_eq!(listed[&named("a").name], listed[&named("b").name]);
    istiod.remove(&named("a").name);
    istiod.push([named("a")]);
    assert_eq!(
        [changes(&mut client), changes(&mut client)],
        [["-a"], ["+a"]]
    );
}

#[test]
fn a_list_too_long_for_the_server_is_left_out_and_removals_are_still_found() {
    let long = |number: u32| {
        let name = format!("{number:0>2000}");
        pod("shop", &name, &[Ipv4Addr::from(number).into()])
    };
    let (mut client, istiod) = Client::of((0..2200).map(|number| long(number).into()));
    assert_eq!(client.addresses().0.len(), 2200);
    client.policies();
    istiod.settle(1);

    istiod.stop();
    istiod.remove(&long(7).uid);
    istiod.resume();
    let (workloads, _, removed) = client.addresses();
    assert_eq!((workloads.len(), removed), (0, vec![long(7).uid]));
    client.policies();
    istiod.push([named("a")]);
    assert_eq!(changes(&mut client), ["+a"]);
}

#[test]
fn each_stream_reads_the_root_and_the_token_again() {
    let (mut client, istiod) = Client::of([]);
    client.addresses();
    client.policies();
    let new = Arc::new(TestCa::new());
    istiod.set_roots(&new, &[&new]);
    istiod.set_token("second-token");
    istiod.recycle_streams();
    client.addresses();
    let calls = istiod.record().calls;
    assert_eq!(calls[1]["authorization"], "Bearer second-token");
    let terminations = client.health.borrow().terminations.clone();
    assert_eq!(terminations, [("Reconnect", 1)].into());
}

#[test]
fn a_server_that_does_not_prove_itself_never_sees_the_token() {
    let istiod = Istiod::start(&Arc::default());
    let wrong_root = Endpoint {
        roots: Roots::Pem(TestCa::new().root_pem().into()),
        ..endpoint(&istiod)
    };
    let wrong_name = Endpoint {
        server_name: Some("istiod.example".try_into().unwrap()),
        ..endpoint(&istiod)
    };
    for endpoint in [wrong_root, wrong_name] {
        Client::start(endpoint).wait_for_end("ConnectionError");
        assert!(istiod.record().calls.is_empty());
    }
}

#[test]
fn a_refused_token_gives_no_push() {
    let istiod = Istiod::start(&Arc::default());
    let mut client = Client::start(Endpoint {
        token: Some(Token::Text("stale".into())),
        ..endpoint(&istiod)
    });
    client.wait_for_end("ConnectionError");
    istiod.wait_for("another attempt", |record| record.calls.len() > 1);
    assert!(client.pushes.is_empty() && !client.health.borrow().connected);
}

#[test]
fn follows_a_server_without_tls() {
    let istiod = Istiod::without_tls(&Arc::default());
    istiod.push([named("a")]);
    assert_eq!(changes(&mut Client::start(endpoint(&istiod))), ["+a"]);
}

#[test]
fn a_nack_stays_short_however_much_is_wrong() {
    let garbage = |number| Resource {
        value: vec![0xff; 3].into(),
        ..named(&format!("{number}"))
    };
    let (mut client, istiod) = Client::of((0..25).map(garbage).chain([named("good")]));
    assert_eq!(changes(&mut client), ["+good"]);
    let nacks = istiod.wait_for("a NACK", |it| !it.nacks.is_empty()).nacks;
    assert!(nacks[0].starts_with("Kubernetes//Pod/shop/0: failed to decode"));
    assert!(nacks[0].ends_with("; and 15 more"), "{nacks:?}");
    assert_eq!(client.health.borrow().rejected, 25);
}
