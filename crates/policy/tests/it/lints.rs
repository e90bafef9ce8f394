//! Each warning, beside the corrected policy that must draw none.

use crate::support::{parse, policy, resource, workload};

fn warnings(yaml: &str) -> Vec<String> {
    parse(yaml)
        .unwrap()
        .warnings()
        .iter()
        .map(|warning| warning.one_line())
        .collect()
}

fn assert_trap(lint: &str, complaint: &str, fixed: &str) {
    let found = warnings(lint);
    assert!(
        found.len() == 1 && found[0].contains(complaint),
        "{lint}: {found:?}"
    );
    assert_eq!(warnings(fixed), [""; 0], "{fixed}");
}

#[test]
fn values_that_do_not_match_what_they_seem_to() {
    let rule = |side: &str, field: &str, values: &str| {
        let entry = if side == "to" { "operation" } else { "source" };
        policy(
            "p",
            format!("{{rules: [{side}: [{entry}: {{{field}: [{values}]}}]]}}"),
        )
    };
    for (side, field, lint, complaint, fixed) in [
        (
            "to",
            "paths",
            "/a/*/b",
            "has a star inside it",
            "'/a/{*}/b', /a/*, '*.png'",
        ),
        ("to", "notPaths", "admin", "start it with `/`", "/admin"),
        ("to", "paths", "/a/../%62", "write `/b`", "/b"),
        (
            "to",
            "paths",
            "/café/*",
            "write `/caf%C3%A9/*`",
            "/caf%C3%A9/*, /a/.*",
        ),
        ("to", "paths", "'*%2Epng'", "write `*.png`", "'*..', '*/'"),
        ("to", "paths", "'/a?b=c'", "without their query", "/a"),
        (
            "to",
            "hosts",
            "example.com",
            "also list `example.com:*`",
            "example.com, 'example.com:*'",
        ),
        (
            "to",
            "hosts",
            "'[::1]'",
            "misses a Host header with a port",
            "'[::1]:80'",
        ),
        (
            "to",
            "hosts",
            "'*.example.com:*'",
            "literal star",
            "'*.example.com:80', '*.example.com'",
        ),
        ("to", "methods", "get", "upper case", "GET"),
        (
            "from",
            "principals",
            "'spiffe://cluster.local/ns/a/sa/b'",
            "leave out `spiffe://`",
            "cluster.*/ns/a/sa/b",
        ),
        (
            "from",
            "principals",
            "cluster.local/ns/*/sa/b",
            "literal star",
            "'*/sa/b'",
        ),
        (
            "to",
            "methods",
            "'GET, POST'",
            "a value of its own",
            "GET, POST",
        ),
        (
            "from",
            "principals",
            "cluster.local/ns/a/b",
            "/ns/NAMESPACE/sa/ACCOUNT",
            "cluster.local/ns/a/*",
        ),
        (
            "from",
            "principals",
            "other.org/ns/a/sa/b",
            "trust domain",
            "cluster.local/ns/a/sa/b",
        ),
        ("from", "namespaces", "'a,b'", "a value of its own", "a, b"),
        ("from", "namespaces", "'*a'", "every identity", "'*-qa'"),
        (
            "from",
            "requestPrincipals",
            "'https://login*'",
            "no ordinary token",
            "'https://login/*', '*'",
        ),
    ] {
        assert_trap(
            &rule(side, field, lint),
            complaint,
            &rule(side, field, fixed),
        );
    }
}

#[test]
fn conditions_that_are_easy_to_misread() {
    let claim = |value| {
        policy(
            "p",
            format!(
                "{{rules: [when: [{{key: 'request.auth.claims[admin]', values: [{value}]}}]]}}"
            ),
        )
    };
    assert_trap(&claim("'true'"), "never a boolean claim", &claim("admin"));
    let remote = |more| {
        policy(
            "p",
            format!("{{rules: [from: [source: {{remoteIpBlocks: [10.0.0.1]{more}}}]]}}"),
        )
    };
    assert_trap(
        &remote(""),
        "any caller in the mesh can write",
        &remote(", namespaces: [edge]"),
    );
}

#[test]
fn a_blank_field_lets_everyone_through() {
    let source = |field| {
        policy(
            "p",
            format!("{{rules: [from: [source: {{{field}, ipBlocks: [10.0.0.0/8]}}]]}}"),
        )
    };
    for blank in ["principals: []", "principals: null"] {
        assert_trap(
            &source(blank),
            "an empty `principals` puts no limit",
            &source("notPrincipals: []"),
        );
    }
}

#[test]
fn resources_that_pass_the_workload_by() {
    let miss = |yaml: &str| parse(yaml).unwrap().miss(&workload());
    let (own, selector) = (policy("p", "{}"), "{selector: {matchLabels: {app: a}}}");
    let elsewhere = own.replace("foo", "bar");
    let mesh = |spec| resource("PeerAuthentication", "m", spec).replace("foo", "istio-system");
    for quiet in [String::new(), mesh("{}"), own.clone() + &elsewhere] {
        assert_eq!(miss(&quiet), None, "{quiet}");
    }
    for (yaml, kind, advice) in [
        (elsewhere.clone(), "resource", "those loaded are in `bar`"),
        (
            elsewhere + &mesh("{}"),
            "AuthorizationPolicy",
            "those loaded are in `bar`",
        ),
        (policy("p", selector), "resource", "check their selectors"),
    ] {
        let warning =
            format!("no {kind} selects this workload (namespace `foo`, no labels); {advice}");
        assert_eq!(miss(&yaml), Some(warning));
    }
}

#[test]
fn an_http_only_deny_closes_tcp_ports() {
    let deny = |fields| {
        policy(
            "p",
            format!("{{action: DENY, rules: [to: [operation: {{{fields}}}]]}}"),
        )
    };
    assert_trap(
        &deny("paths: [/admin]"),
        "closes every TCP port",
        &deny("paths: [/admin], ports: ['80']"),
    );
}

#[test]
fn a_stray_dash_splits_a_rule() {
    let (from, to) = (
        "from: [source: {namespaces: [a]}]",
        "to: [operation: {paths: [/]}]",
    );
    let when = "when: [{key: source.ip, values: [10.0.0.1]}]";
    let rules = |rules: String| policy("p", format!("{{rules: [{rules}]}}"));
    assert_trap(
        &rules(format!("{from}, {to}")),
        "the dash before `to`",
        &rules(format!("{{{from}, {to}}}, {to}")),
    );
    assert_trap(
        &rules(format!("{{{from}, {to}}}, {when}")),
        "the dash before `when`",
        &rules(format!("{from}, {from}")),
    );
}

#[test]
fn plaintext_escapes_a_deny_unless_mtls_is_strict_throughout() {
    let deny = policy(
        "p",
        "{action: DENY, rules: [from: [source: {namespaces: [a]}]]}",
    );
    let strict = deny.clone() + &resource("PeerAuthentication", "all", "{mtls: {mode: STRICT}}");
    assert_trap(&deny, "plaintext caller", &strict);
    let exception = "{selector: {matchLabels: {app: a}}, portLevelMtls: {80: {mode: PERMISSIVE}}}";
    let relaxed = strict + &resource("PeerAuthentication", "one", exception);
    assert_trap(
        &relaxed,
        "plaintext caller",
        &deny.replace("namespaces", "notNamespaces"),
    );
}

#[test]
fn resources_that_are_not_enforced_as_written() {
    let clean = policy("p", "{}");
    assert_trap(
        &policy("p", "{targetRefs: [{kind: Service, name: a}]}"),
        "no other proxy enforces it",
        &clean,
    );
    assert_trap(
        &clean.replace(
            "metadata: {",
            "metadata: {annotations: {istio.io/dryrun: 'true'}, ",
        ),
        "is enforced",
        &clean,
    );
    assert_trap(&policy("p", "{rules: [from: []]}"), "puts no limit", &clean);
    let label = |value| {
        policy(
            "p",
            format!("{{selector: {{matchLabels: {{app: '{value}'}}}}}}"),
        )
    };
    assert_trap(&label("web "), "no pod can have", &label("Web_1.a"));
    assert_trap(&label("web."), "no pod can have", &label(""));
    let selecting = resource(
        "PeerAuthentication",
        "p",
        "{selector: {matchLabels: {a: b}}}",
    );
    assert_trap(
        &selecting.replace("foo", "istio-system"),
        "is ignored",
        &selecting,
    );
}
