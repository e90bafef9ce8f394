//! CUSTOM policies, and how their providers are declared.

use std::time::Duration;

use culvert_policy::ext_authz::{Answer, Edits, Outcome, Providers};
use culvert_policy::{
    Admission, CustomRefusal, Engine, Options, Reason, Scratch, Strictness, Traffic,
};
use serde_json::{Value, json};

use crate::support::{NOW, at, dry_run, engine, engine_under, from, get, parse, policy, value};

fn custom(provider: &str, rule: &str) -> String {
    policy(
        provider,
        format!("{{action: CUSTOM, provider: {{name: {provider}}}, rules: [{rule}]}}"),
    )
}

const ADMIN: &str = "{to: [operation: {ports: ['80'], paths: [/admin]}]}";

fn gate(settings: Value) -> Value {
    let mut all = json!({"service": "auth/gate.auth.svc.cluster.local", "port": 80});
    (all.as_object_mut().unwrap()).extend(settings.as_object().unwrap().clone());
    json!({"name": "gate", "envoyExtAuthzHttp": all})
}

fn options(entries: &[Value]) -> Options {
    let mut providers = Providers::default();
    entries.iter().for_each(|entry| _ = providers.add(entry));
    Options {
        providers: Some(providers),
        ..Options::default()
    }
}

/// The verdict on a request that the provider `gate` has allowed.
fn allowed(engine: &Engine, path: &str) -> String {
    let answer = Answer {
        provider: "gate".into(),
        outcome: Outcome::Allowed(Edits::default()),
    };
    let (connection, scratch) = (from("a", 80), &mut Scratch::new());
    let verdict = engine.check_answered(
        &connection,
        &mut get(path, &[]),
        Some(&answer),
        at(NOW),
        scratch,
    );
    format!("{}: {verdict}", verdict.decision())
}

#[test]
fn without_a_usable_provider_only_what_it_matches_is_denied() {
    let (good, one) = (gate(json!({"failOpen": true})), custom("gate", ADMIN));
    let two = one.clone() + &custom("other", ADMIN);
    for (entries, policies, why) in [
        (vec![], &one, "is not in extensionProviders"),
        (vec![good.clone(), good.clone()], &one, "declared twice"),
        (
            vec![json!({"name": "gate", "zipkin": {}})],
            &one,
            "needs one of",
        ),
        (
            vec![gate(json!({"failOpen": true, "novel": 1}))],
            &one,
            "\"novel\" is not known",
        ),
        (vec![good.clone()], &two, "can have one provider"),
    ] {
        let engine = engine_under(&options(&entries), policies);
        assert!(engine.provider_problem().unwrap().contains(why), "{why}");
        let verdict = allowed(&engine, "/admin");
        assert!(
            verdict.starts_with("deny: denied by foo/gate rules[0]") && verdict.contains(why),
            "{verdict}"
        );
        assert!(allowed(&engine, "/").starts_with("allow"));
        assert!(
            engine
                .check_tcp(&from("a", 5432), &mut Scratch::new())
                .is_allowed()
        );
    }
    assert!(allowed(&engine_under(&options(&[good]), &one), "/admin").starts_with("allow"));
}

#[test]
fn a_rule_on_the_connection_alone_still_has_each_request_asked_about() {
    let engine = engine_under(
        &options(&[gate(json!({}))]),
        &custom("gate", "{to: [operation: {ports: ['80']}]}"),
    );
    let (connection, scratch) = (from("a", 80), &mut Scratch::new());
    assert_eq!(engine.admit(&connection, scratch), Admission::Inspect);
    assert!(!engine.inspects(81));
    for engine in [engine.linear(), engine.clone()] {
        let verdict = engine.check_http(&connection, &mut get("/", &[]), at(NOW), scratch);
        assert!(matches!(
            verdict.reason,
            Reason::Custom(_, CustomRefusal::Unasked)
        ));
        assert!(!verdict.is_allowed());
    }
    assert!(engine.recheck(&connection, Traffic::Http, scratch).is_ok());
    let is_sni_known = true;
    for traffic in [
        Traffic::Opaque { is_sni_known },
        Traffic::Uninspected { is_sni_known },
    ] {
        assert!(engine.recheck(&connection, traffic, scratch).is_err());
    }
}

#[test]
fn a_callers_copy_of_the_providers_header_stays_only_under_istios_strictness() {
    let entry = gate(json!({"headersToUpstreamOnAllow": ["x-*"]}));
    for (strictness, expected) in [(Strictness::Strict, "-"), (Strictness::Istio, "root")] {
        let options = Options {
            strictness,
            ..options(std::slice::from_ref(&entry))
        };
        let (engine, mut head) = (
            engine_under(&options, &custom("gate", ADMIN)),
            get("/", &[("x-user", "root")]),
        );
        assert!(
            engine
                .check_http(&from("a", 80), &mut head, at(NOW), &mut Scratch::new())
                .is_allowed()
        );
        assert_eq!(value(&head, "x-user"), expected);
        assert!(
            ["x-request-id", "x-forwarded-client-cert"]
                .iter()
                .all(|name| head.contains(name))
        );
    }
}

#[test]
fn a_callers_copy_is_removed_even_while_the_provider_cannot_be_used() {
    let listing = |port: u16| gate(json!({"headersToUpstreamOnAllow": ["x-user"], "port": port}));
    let one = custom("gate", ADMIN);
    for (entries, policies) in [
        (vec![listing(80)], custom("another", ADMIN) + &one),
        (vec![listing(0)], one.clone()),
        (vec![listing(80), gate(json!({}))], one),
    ] {
        let engine = engine_under(&options(&entries), &policies);
        let mut head = get("/", &[("x-user", "root")]);
        let verdict = engine.check_http(&from("a", 80), &mut head, at(NOW), &mut Scratch::new());
        assert!(verdict.is_allowed() && engine.provider_problem().is_some());
        assert_eq!(value(&head, "x-user"), "-");
        assert!(engine.writes_header(b"x-user"));
    }
}

#[test]
fn the_dump_has_the_providers_settings_without_its_keys_or_else_its_fault() {
    let dump = |entries: &[Value]| {
        let engine = engine_under(&options(entries), &custom("gate", ADMIN));
        serde_json::to_value(engine.dump()).unwrap()
    };
    let settings = |key: &str| {
        gate(json!({
            "timeout": "0.25s", "failOpen": true, "statusOnError": "503", "pathPrefix": "/check",
            "includeRequestHeadersInCheck": ["cookie"], "includeAdditionalHeadersInCheck": {"x-key": key},
            "headersToUpstreamOnAllow": ["x-*"], "headersToDownstreamOnAllow": ["a"], "headersToDownstreamOnDeny": [],
        }))
    };
    assert_eq!(
        dump(&[settings("sesame")])["provider"],
        settings("[redacted]")
    );
    let error = dump(&[])["providerError"].to_string();
    assert!(error.contains("not in extensionProviders"), "{error}");
}

#[test]
fn a_tool_asks_nobody_but_can_assume_that_the_provider_allows() {
    let closed = policy("closed", format!("{{action: DENY, rules: [{ADMIN}]}}"));
    assert!(parse(custom("gate", ADMIN)).unwrap().warnings().is_empty());
    let alone = engine(custom("gate", ADMIN));
    assert!(allowed(&alone, "/admin").ends_with("\"gate\" has not been asked"));
    assert!(allowed(&alone.assuming_provider_allows(), "/admin").starts_with("allow"));
    let both = engine(custom("gate", ADMIN) + &closed).assuming_provider_allows();
    assert!(allowed(&both, "/admin").starts_with("deny: denied by foo/closed"));
}

#[test]
fn as_in_istio_it_cannot_be_a_dry_run() {
    let errors = parse(dry_run(custom("gate", ADMIN)))
        .unwrap_err()
        .to_string();
    assert!(errors.contains("only an ALLOW or DENY"), "{errors}");
}

#[test]
fn settings_are_read_in_each_of_protobufs_spellings_and_faults_name_their_field() {
    let entry = json!({"name": "gate", "envoy_ext_authz_grpc": {
        "service": "::1", "port": "9191", "timeout": "0.25s", "fail_open": true, "statusOnError": "503",
        "clearRouteCache": false, "includeRequestBodyInCheck": null,
    }});
    let engine = engine_under(&options(&[entry]), &custom("gate", ADMIN));
    let it = engine.provider().unwrap();
    let read = (
        it.port,
        it.timeout,
        it.fail_open,
        it.status_on_error.as_u16(),
        it.wants_body,
    );
    assert_eq!(read, (9191, Duration::from_millis(250), true, 503, false));

    for (field, value) in [
        ("service", json!("http://gate")),
        ("port", json!(0)),
        ("port", json!(65536)),
        ("timeout", json!("-1s")),
        ("timeout", json!(5)),
        ("failOpen", json!("no")),
        ("statusOnError", json!("100")),
        ("pathPrefix", json!("check")),
        ("pathPrefix", json!("/a b")),
        ("headersToUpstreamOnAllow", json!(["*"])),
        (
            "includeAdditionalHeadersInCheck",
            json!({"a": "%START_TIME%"}),
        ),
        ("includeAdditionalHeadersInCheck", json!({"a": "5%"})),
        ("includeAdditionalHeadersInCheck", json!({"a": "b\r\nc: d"})),
        (
            "includeAdditionalHeadersInCheck",
            json!({"content-length": "1"}),
        ),
    ] {
        let error = Providers::default()
            .add(&gate(json!({field: value})))
            .unwrap_err();
        assert!(error.contains(field), "{error}");
    }
}
