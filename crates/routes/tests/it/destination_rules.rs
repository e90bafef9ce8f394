use crate::{compile, resource};

const TLS: &str = "trafficPolicy: {tls: {mode: SIMPLE}}";

fn originates_tls(resources: &[String], port: u16) -> bool {
    let service = ("shop", "api.shop.svc.cluster.local");
    compile(&resources.concat())
        .traffic_policy(service, port)
        .originates_tls
}

fn rule(namespace: &str, spec: &str) -> String {
    resource(
        "DestinationRule",
        &format!("name: a, namespace: {namespace}"),
        spec,
    )
}

#[test]
fn the_nearest_namespace_and_then_the_most_specific_host_decide() {
    let mesh = rule("istio-system", &format!("host: '*.local', {TLS}"));
    let wildcard = rule("shop", &format!("host: '*.shop.svc.cluster.local', {TLS}"));
    let hidden = rule(
        "istio-system",
        &format!("host: '*.local', exportTo: [.], {TLS}"),
    );
    let own = rule("shop", "host: api");
    assert!(originates_tls(std::slice::from_ref(&mesh), 80));
    assert!(!originates_tls(&[hidden], 80));
    assert!(!originates_tls(&[mesh, own.clone()], 80));
    assert!(!originates_tls(&[wildcard, own], 80));
}

#[test]
fn tls_may_be_asked_for_on_one_port_or_by_a_backend_tls_policy() {
    let spec = "host: api, trafficPolicy: {portLevelSettings: [{port: {number: 80}, tls: {mode: MUTUAL}}]}";
    assert_eq!(
        [80, 81].map(|port| originates_tls(&[rule("shop", spec)], port)),
        [true, false]
    );
    let policy = resource(
        "BackendTLSPolicy",
        "name: a",
        "targetRefs: [{kind: Service, name: api}]",
    );
    assert!(originates_tls(&[policy], 80));
}
