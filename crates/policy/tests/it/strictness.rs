//! The two places where verdicts are stricter than Istio's by default.

use culvert_policy::{
    Connection, Decision, Engine, Options, Reading, Scratch, Strictness, TrustedProxies,
};

use crate::support::{NOW, at, dry_run, engine, engine_under, from, get, plaintext, policy};

fn rule(action: &str, rule: &str) -> String {
    policy("p", format!("{{action: {action}, rules: [{rule}]}}"))
}

fn istio() -> Options {
    Options {
        strictness: Strictness::Istio,
        ..Options::default()
    }
}

/// Also checks that the index, the linear evaluator and the explanation agree.
fn admits(engine: &Engine, caller: &Connection, target: &str, headers: &[(&str, &str)]) -> bool {
    let (linear, request) = (engine.linear(), || get(target, headers));
    let verdict = engine.check_http(caller, &mut request(), at(NOW), &mut Scratch::new());
    assert_eq!(
        verdict,
        linear.check_http(caller, &mut request(), at(NOW), &mut Scratch::new())
    );
    assert_eq!(
        verdict,
        engine
            .explain(caller, Some(&mut request()), at(NOW))
            .verdict
    );
    verdict.is_allowed()
}

#[test]
fn no_spelling_of_a_path_passes_a_deny_on_it() {
    let text = rule(
        "DENY",
        "to: [operation: {paths: [/admin, /a/b, /secret/*]}]",
    );
    let (strict, exact) = (engine(text.clone()), engine_under(&istio(), &text));
    for path in [
        "//admin",
        "/admin;x",
        "/admin;x?q",
        "//admin;x=1;y",
        "/;x/admin",
        "/a;x//b",
        "/\\admin",
        "/a%2Fb",
        "/%2fadmin",
        "/admin;x%2fy",
        "/a;x%2fb",
        "/public%2f..%2fadmin",
        "/public%2f%2e%2e;%2fadmin",
        "/public%2f%2f..%2fadmin",
        "/secret%2f..%2fpublic",
    ] {
        assert!(!admits(&strict, &from("a", 80), path, &[]), "{path}");
        assert!(admits(&exact, &from("a", 80), path, &[]), "{path}");
    }
    for path in [
        "//public",
        "/public;admin",
        "/x%2Fadmin",
        "/x?//admin;",
        "/admin%3Bx",
    ] {
        assert!(admits(&strict, &from("a", 80), path, &[]), "{path}");
    }
}

#[test]
fn an_allow_must_cover_every_reading_but_the_decoded_one() {
    let engine = engine(rule(
        "ALLOW",
        "to: [operation: {paths: ['*.css', '/projects/{*}']}, operation: {paths: [/api/*], notPaths: [/api/admin]}]",
    ));
    for (path, expected) in [
        ("/site.css", true),
        ("/admin;.css", false),
        ("/api//admin", false),
        ("/api/admin;x", false),
        ("/api//users;v=2", true),
        ("/projects/group%2Fname", true),
        ("//api/users", false),
    ] {
        assert_eq!(
            admits(&engine, &from("a", 80), path, &[]),
            expected,
            "{path}"
        );
    }
    let explained = engine.explain(&from("a", 80), Some(&mut get("/admin;.css", &[])), at(NOW));
    assert_eq!(explained.verdict.reading, Some(Reading::Path));
    let unmet = &explained.misses[0].unmet[0].message;
    assert!(unmet.contains("`/admin` does not match"), "{unmet}");
}

#[test]
fn the_path_header_has_the_same_readings_and_the_application_gets_what_was_sent() {
    let engine = engine(rule(
        "DENY",
        "when: [{key: 'request.headers[:path]', values: ['/a?b']}]",
    ));
    assert!(!admits(&engine, &from("a", 80), "//a?b", &[]));
    let mut request = get("//a;x%2Fy?c", &[]);
    let verdict = engine.check_http(&from("a", 80), &mut request, at(NOW), &mut Scratch::new());
    assert!(verdict.is_allowed());
    assert_eq!(request.target(), b"//a;x%2Fy?c");
}

#[test]
fn a_dry_run_foretells_the_stricter_verdict() {
    for (action, paths) in [("DENY", "/admin"), ("ALLOW", "'*.css', '/p/{*}'")] {
        let text = rule(action, &format!("to: [operation: {{paths: [{paths}]}}]"));
        let (enforced, tried) = (engine(text.clone()), engine(dry_run(text)));
        for path in ["//admin", "/admin;.css", "/%2Fadmin", "/p/a%2Fb", "//a.css"] {
            let verdict = tried.check_http(
                &from("a", 80),
                &mut get(path, &[]),
                at(NOW),
                &mut Scratch::new(),
            );
            assert!(verdict.is_allowed());
            assert_eq!(
                verdict
                    .dry_run
                    .is_none_or(|it| it.decision == Decision::Allow),
                admits(&enforced, &from("a", 80), path, &[]),
                "{action} {path}"
            );
        }
    }
}

#[test]
fn forwarded_for_helps_only_a_trusted_proxy() {
    let listing = |addresses: &[&str], principals: Option<&[&str]>| Options {
        trusted_proxies: TrustedProxies {
            addresses: addresses.iter().map(|it| it.parse().unwrap()).collect(),
            principals: principals.map(|all| all.iter().map(|it| it.to_string()).collect()),
        },
        ..Options::default()
    };
    let callers = [plaintext(80), from("ingress", 80), from("shop", 80)];
    for text in [
        rule("ALLOW", "from: [source: {remoteIpBlocks: [192.0.2.0/24]}]"),
        rule("DENY", "from: [source: {remoteIpBlocks: [10.0.0.1]}]"),
        rule("DENY", "when: [{key: remote.ip, notValues: [192.0.2.7]}]"),
    ] {
        for (options, expected) in [
            (Options::default(), [false, true, true]),
            (istio(), [true, true, true]),
            (listing(&["10.0.0.0/24"], None), [true, true, true]),
            (listing(&["10.0.1.0/24"], None), [false, true, true]),
            (
                listing(&[], Some(&["cluster.local/ns/ingress/*"])),
                [false, true, false],
            ),
            (listing(&["10.0.0.0/24"], Some(&[])), [true, false, false]),
        ] {
            let engine = engine_under(&options, &text);
            let forwarded = [("x-forwarded-for", "192.0.2.7")];
            let admitted = callers
                .each_ref()
                .map(|it| admits(&engine, it, "/", &forwarded));
            assert_eq!(admitted, expected, "{text}{:?}", options.trusted_proxies);
        }
    }
}

#[test]
fn an_unlisted_proxy_is_held_to_both_addresses_on_every_path() {
    let engine = engine(rule(
        "DENY",
        "{from: [source: {remoteIpBlocks: [10.0.0.1, 192.0.2.9]}], to: [operation: {paths: [/admin]}]}, \
         from: [source: {remoteIpBlocks: [192.0.2.8]}]",
    ));
    let ask = |path, address| {
        admits(
            &engine,
            &plaintext(80),
            path,
            &[("x-forwarded-for", address)],
        )
    };
    assert!(ask("/", "192.0.2.7"));
    assert!(!ask("/", "192.0.2.8"));
    assert!(!ask("//admin", "192.0.2.7"));
}
