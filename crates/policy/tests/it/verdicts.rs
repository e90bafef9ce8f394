//! What the recorded cases do not cover: admission, reporting, settings and ztunnel's policies.

use culvert_policy::{
    Admission, Connection, Engine, Options, Reason, Resources, Scratch, Traffic, Workload, ztunnel,
};
use culvert_yaml::File;

use crate::support::{
    NOW, at, dry_run, engine, from, get, jwks, plaintext, policy, resource, workload,
};

fn allows(engine: &Engine, connection: &Connection) -> bool {
    let verdict = engine.check_tcp(connection, &mut Scratch::new());
    assert_eq!(
        verdict,
        engine.linear().check_tcp(connection, &mut Scratch::new())
    );
    verdict.is_allowed()
}

#[test]
fn only_ports_that_an_http_rule_can_reach_are_inspected() {
    let inspected = |rule: &str| {
        let engine = engine(policy("p", format!("{{rules: [{rule}]}}")));
        [80, 81, 82].map(|port| engine.inspects(port))
    };
    assert_eq!(inspected("from: [source: {namespaces: [a]}]"), [false; 3]);
    assert_eq!(
        inspected("from: [source: {remoteIpBlocks: [10.0.0.1]}]"),
        [true; 3]
    );
    assert_eq!(
        inspected("to: [operation: {paths: [/], ports: ['80']}]"),
        [true, false, false]
    );
    assert_eq!(
        inspected("to: [operation: {paths: [/], notPorts: ['80']}]"),
        [false, true, true]
    );
    // On TCP the whole rule is dropped, so port 81's verdict depends on the protocol.
    assert_eq!(
        inspected("to: [operation: {paths: [/], ports: ['80']}, operation: {ports: ['81']}]"),
        [true, true, false]
    );
    let rules = format!("{{jwtRules: [{{issuer: i, jwks: '{}'}}]}}", jwks("key"));
    assert!(engine(resource("RequestAuthentication", "r", rules)).inspects(82));

    let engine = engine(policy(
        "p",
        "{rules: [when: [{key: connection.sni, values: [a]}, {key: destination.port, values: ['443']}]]}",
    ));
    assert_eq!(
        [
            engine.reads_sni(443),
            engine.reads_sni(80),
            engine.inspects(443)
        ],
        [true, false, false]
    );
}

#[test]
fn a_caller_that_no_request_could_help_may_connect_but_does_not_outlast_a_change() {
    let engine = engine(policy(
        "p",
        "{rules: [{from: [source: {namespaces: [a]}], to: [operation: {paths: [/]}]}]}",
    ));
    let scratch = &mut Scratch::new();
    for (namespace, expected) in [("a", Ok(())), ("b", Err(Reason::NotAllowed.into()))] {
        let connection = from(namespace, 80);
        assert_eq!(engine.admit(&connection, scratch), Admission::Inspect);
        assert_eq!(
            engine.recheck(&connection, Traffic::Http, scratch),
            expected
        );
    }
}

#[test]
fn a_rule_on_the_server_name_waits_only_for_a_plaintext_caller() {
    let engine = engine(policy(
        "p",
        "{rules: [when: [{key: connection.sni, values: [a]}]]}",
    ));
    let (scratch, refused) = (&mut Scratch::new(), Reason::NotAllowed.into());
    let (unnamed, named) = (plaintext(80), plaintext(80).with_sni("a"));
    assert_eq!(engine.admit(&unnamed, scratch), Admission::Inspect);
    assert_eq!(
        engine.admit(&from("a", 80), scratch),
        Admission::Decided(refused)
    );
    for (connection, traffic, expected) in [
        (&unnamed, Traffic::Http, Ok(())),
        (&from("a", 80), Traffic::Http, Err(refused)),
        (&named, Traffic::Opaque { is_sni_known: true }, Ok(())),
        (
            &unnamed,
            Traffic::Opaque {
                is_sni_known: false,
            },
            Err(refused),
        ),
        (
            &unnamed,
            Traffic::Uninspected {
                is_sni_known: false,
            },
            Err(refused),
        ),
    ] {
        assert_eq!(engine.recheck(connection, traffic, scratch), expected);
    }
}

#[test]
fn audit_and_dry_run_are_reported_and_change_nothing() {
    let paths = |action, paths| {
        format!("{{action: {action}, rules: [to: [operation: {{paths: [{paths}]}}]]}}")
    };
    let engine = engine(
        policy("audit", paths("AUDIT", "/a"))
            + &dry_run(policy("deny", paths("DENY", "/a")))
            + &dry_run(policy("allow", paths("ALLOW", "/a, /b"))),
    );
    let report = |path| {
        let verdict = engine.check_http(
            &plaintext(80),
            &mut get(path, &[]),
            at(NOW),
            &mut Scratch::new(),
        );
        assert!(verdict.is_allowed());
        (
            verdict.audit.map(|rule| rule.name()),
            verdict.dry_run.unwrap().to_string(),
        )
    };
    assert_eq!(
        report("/a"),
        (
            Some("audit"),
            "foo/deny rules[0] (p.yaml:10) would deny".into()
        )
    );
    assert_eq!(
        report("/b"),
        (None, "foo/allow rules[0] (p.yaml:15) would allow".into())
    );
    assert_eq!(
        report("/c"),
        (
            None,
            "no dry-run ALLOW rule matched, which would deny".into()
        )
    );
}

#[test]
fn until_its_provider_answers_a_custom_policy_denies_what_it_matches() {
    let text = policy(
        "p",
        "{action: CUSTOM, provider: {name: opa}, rules: [to: [operation: {ports: ['80'], paths: [/admin]}]]}",
    );
    let engine = engine(text);
    let check = |path| {
        engine.check_http(
            &from("a", 80),
            &mut get(path, &[]),
            at(NOW),
            &mut Scratch::new(),
        )
    };
    assert!(check("/").is_allowed());
    assert!(allows(&engine, &from("a", 5432)));
    assert!(!check("/admin").is_allowed());
    let why = check("/admin").to_string();
    assert!(
        why.contains("foo/p rules[0]") && why.contains("external authorizer"),
        "{why}"
    );
}

#[test]
fn cluster_local_stands_for_the_meshs_own_trust_domain() {
    let file = File::new(
        "p.yaml",
        policy(
            "p",
            "{rules: [from: [source: {principals: [cluster.local/ns/a/sa/app]}]]}",
        ),
    );
    let options = Options {
        trust_domain: "corp.test".into(),
        ..Options::default()
    };
    let engine = Engine::compile(
        &Resources::parse(&[file], &options).unwrap(),
        &[],
        &workload(),
    );
    assert!(allows(
        &engine,
        &plaintext(80).with_principal("corp.test/ns/a/sa/app")
    ));
    assert_eq!(
        engine.check_peer(&from("a", 80)).unwrap().reason,
        Reason::ForeignTrustDomain("corp.test")
    );
}

#[test]
fn a_dual_stack_socket_does_not_hide_an_ipv4_caller() {
    let engine = engine(policy(
        "p",
        "{action: DENY, rules: [from: [source: {ipBlocks: [10.0.0.0/8]}]]}",
    ));
    assert!(!allows(
        &engine,
        &Connection::new(
            "::ffff:10.0.0.1".parse().unwrap(),
            "[::1]:80".parse().unwrap()
        )
    ));
}

fn converted(head: &str, rules: &str, named: &[&str]) -> Engine {
    let yaml = format!("{{name: p, dryRun: false, {head}, rules: {rules}}}");
    let policy: ztunnel::Policy = File::new("z.yaml", yaml)
        .parse_yaml()
        .unwrap_or_else(|error| panic!("{error}"));
    let workload = Workload {
        authorization_policies: named.iter().map(|name| name.to_string()).collect(),
        ..workload()
    };
    Engine::compile(&Resources::empty(&Options::default()), &[policy], &workload)
}

#[test]
fn ztunnel_rules_mean_what_they_do_in_ztunnel() {
    let callers = [from("a", 80), from("ab", 81), plaintext(80)];
    for (rules, expected) in [
        ("[]", [false; 3]),
        ("[[]]", [true; 3]),
        ("[[[]]]", [true; 3]),
        ("[[[{}]]]", [false; 3]),
        ("[[[{}, {destinationPorts: [81]}]]]", [false, true, false]),
        (
            "[[[{namespaces: [!Prefix a]}], [{notDestinationPorts: [81]}]]]",
            [true, false, false],
        ),
        ("[[[{namespaces: [!Suffix a]}]]]", [true, false, false]),
        ("[[[{namespaces: [!Exact '*']}]]]", [false; 3]),
        ("[[[{namespaces: [!Exact '']}]]]", [false, false, true]),
        (
            "[[[{notPrincipals: [!Presence []]}]]]",
            [false, false, true],
        ),
        (
            "[[[{principals: [{Exact: cluster.local/ns/ab/sa/app}]}]]]",
            [false, true, false],
        ),
        (
            "[[[{notServiceAccounts: [{namespace: a, serviceAccount: app}]}]]]",
            [false, true, true],
        ),
        (
            "[[[{sourceIps: [10.0.0.9/24], notDestinationIps: [10.0.0.1/32]}]]]",
            [true; 3],
        ),
    ] {
        let engine = converted(
            "namespace: foo, scope: Namespace, action: Allow",
            rules,
            &[],
        );
        assert_eq!(
            callers.each_ref().map(|caller| allows(&engine, caller)),
            expected,
            "{rules}"
        );
    }
}

#[test]
fn ztunnel_policies_apply_by_scope_and_a_missing_one_denies_everything() {
    let is_open = |head: &str, named| {
        allows(
            &converted(&format!("{head}, action: Deny"), "[[]]", named),
            &from("a", 80),
        )
    };
    assert!(!is_open("namespace: bar, scope: Global", &[]));
    assert!(is_open("namespace: bar, scope: Namespace", &[]));
    assert!(is_open("namespace: foo, scope: WorkloadSelector", &[]));
    assert!(!is_open(
        "namespace: bar, scope: WorkloadSelector",
        &["bar/p"]
    ));

    let engine = converted(
        "namespace: foo, scope: Global, action: Allow",
        "[[]]",
        &["foo/absent"],
    );
    assert_eq!(
        engine.check_tcp(&from("a", 80), &mut Scratch::new()).reason,
        Reason::MissingPolicy("foo/absent")
    );
}
