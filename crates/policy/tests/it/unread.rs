//! Which ports are inspected, and which connections may go on without being read.

use culvert_policy::{Connection, Decision, Engine, Scratch, Workload};

use crate::support::{
    NOW, at, dry_run, engine, from, get, jwks, parse, plaintext, policy, resource, workload,
};

fn rules(action: &str, rules: &str) -> String {
    policy(
        &action.to_lowercase(),
        format!("{{action: {action}, rules: [{rules}]}}"),
    )
}

fn authentication() -> String {
    let spec = format!("{{jwtRules: [{{issuer: i, jwks: '{}'}}]}}", jwks("key"));
    resource("RequestAuthentication", "r", spec)
}

#[test]
fn rules_that_are_only_reported_have_no_port_inspected() {
    let rule = "{to: [operation: {paths: [/a]}], when: [{key: connection.sni, values: [a]}]}";
    for text in [
        rules("AUDIT", rule),
        dry_run(rules("DENY", rule)),
        dry_run(rules("ALLOW", rule)),
    ] {
        let engine = engine(text);
        assert!(!engine.inspects(80) && !engine.reads_sni(80));
        assert!(engine.reports_requests(80) && engine.reports_sni(80));
        assert!(
            engine
                .check_unread(&plaintext(80), false, &mut Scratch::new())
                .is_allowed()
        );
    }
}

#[test]
fn tokens_are_checked_on_a_tcp_port_only_if_an_http_rule_reaches_it() {
    let rule = "{from: [source: {notRequestPrincipals: ['*']}], to: [operation: {ports: ['82']}]}";
    let resources = parse(authentication() + &rules("DENY", rule)).unwrap();
    let workload = Workload {
        tcp_ports: [81, 82].into(),
        ..workload()
    };
    let engine = Engine::compile(&resources, &[], &workload);
    assert_eq!(
        [80, 81, 82].map(|port| engine.inspects(port)),
        [true, false, true]
    );
    let decide = |port| {
        let mut request = get("/", &[("authorization", "Bearer bad")]);
        engine
            .check_http(&from("a", port), &mut request, at(NOW), &mut Scratch::new())
            .decision()
    };
    assert_eq!(
        [80, 81, 82].map(decide),
        [
            Decision::Unauthenticated,
            Decision::Allow,
            Decision::Unauthenticated
        ]
    );
}

#[test]
fn a_connection_goes_unread_unless_an_enforced_rule_could_refuse_its_caller() {
    let passes = |text: &str, caller: &Connection, is_sni_known| {
        let engine = engine(text);
        engine
            .check_unread(caller, is_sni_known, &mut Scratch::new())
            .is_allowed()
    };
    let (web, other) = (
        "from: [source: {namespaces: [web]}]",
        "from: [source: {namespaces: [other]}]",
    );
    let path = "to: [operation: {paths: [/a]}]";
    let remote = |block| format!("from: [source: {{remoteIpBlocks: [{block}]}}]");
    for (text, expected) in [
        (authentication(), true),
        (rules("ALLOW", &format!("{web}, {{{other}, {path}}}")), true),
        (rules("ALLOW", &format!("{{{web}, {path}}}")), false),
        (rules("DENY", &format!("{{{other}, {path}}}")), true),
        (rules("DENY", &format!("{{{web}, {path}}}")), false),
        (
            rules("DENY", "to: [operation: {paths: [/a], ports: ['81']}]"),
            true,
        ),
        (rules("DENY", &remote("192.0.2.1")), false),
        (
            rules(
                "DENY",
                "from: [source: {remoteIpBlocks: [192.0.2.1], namespaces: [other]}]",
            ),
            true,
        ),
        (rules("ALLOW", &remote("10.0.0.1")), false),
        (
            rules("ALLOW", &format!("{}, {web}", remote("10.0.0.1"))),
            true,
        ),
    ] {
        assert_eq!(passes(&text, &from("web", 80), true), expected, "{text}");
    }
    for text in [
        rules("DENY", "when: [{key: connection.sni, values: [a]}]"),
        rules("ALLOW", "when: [{key: connection.sni, notValues: [a]}]"),
    ] {
        assert!(passes(&text, &plaintext(80), true), "{text}");
        assert!(!passes(&text, &plaintext(80), false), "{text}");
    }
}
