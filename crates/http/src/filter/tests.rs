//! The chain alone, with no socket and no runtime.

use culvert_policy::{Connection, Engine, Options, Resources, Workload};
use culvert_proto::h1::parse_request;
use culvert_proto::head::Head;

use culvert_yaml::File;
use http::{StatusCode, Version};

use super::{FilterChain, RequestState, Step};
use crate::local_reply::LocalReply;
use crate::now::Now;
use crate::{ConnectionInfo, Metrics};

const WEBSOCKET: &str = "Connection: upgrade\r\nUpgrade: websocket\r\n";

/// The engine for the spec of one AuthorizationPolicy.
pub(crate) fn engine(spec: &str) -> Engine {
    let text = format!(
        "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\n\
         metadata: {{name: p, namespace: foo}}\nspec: {spec}"
    );
    let resources = Resources::parse(&[File::new("p.yaml", text)], &Options::default()).unwrap();
    let workload = Workload {
        namespace: "foo".into(),
        ..Workload::default()
    };
    Engine::compile(&resources, &[], &workload)
}

/// A plaintext connection to port 80.
pub(crate) fn info() -> ConnectionInfo {
    let (source, destination) = (([192, 0, 2, 1], 5000).into(), ([192, 0, 2, 2], 80).into());
    ConnectionInfo {
        connection: Connection::new([192, 0, 2, 1].into(), destination),
        source,
        destination,
        identity: None,
        metrics: Metrics::new(&prometheus::Registry::new()).unwrap(),
        reporter: Box::new(()),
    }
}

/// A chain whose policy has one DENY rule.
fn denying(rule: &str) -> FilterChain {
    FilterChain::new(
        info(),
        engine(&format!("{{action: DENY, rules: [{rule}]}}")),
    )
}

/// A policy that denies one path.
pub(crate) fn deny_path(path: &str) -> Engine {
    denying_path(path).engine
}

fn denying_path(path: &str) -> FilterChain {
    denying(&format!("{{to: [operation: {{paths: [{path}]}}]}}"))
}

fn request(version: Version, start: &str, headers: &str) -> (RequestState, Head) {
    let (text, mut head) = (
        format!("{start} HTTP/1.1\r\nHost: app\r\n{headers}\r\n"),
        Head::default(),
    );
    parse_request(text.as_bytes(), &mut head).unwrap();
    head.version = version;
    (
        denying_path("/").start(head, false, Now::read()),
        Head::default(),
    )
}

#[test]
fn both_versions_take_the_same_steps() {
    let chain = denying_path("/admin");
    for version in [Version::HTTP_11, Version::HTTP_2] {
        for (start, expected) in [
            ("GET /a/../b", Ok("/b")),
            ("GET /a/../admin", Err(StatusCode::FORBIDDEN)),
            ("CONNECT app", Err(StatusCode::BAD_REQUEST)),
        ] {
            let (mut state, mut head) = request(version, start, "");
            let outcome = match chain.on_request(&mut state, &mut head) {
                Step::Forward => Ok(str::from_utf8(head.path()).unwrap()),
                Step::Reply(reply) => Err(reply.status),
                Step::Wait(call) => panic!("{call:?}"),
            };
            assert_eq!(outcome, expected, "{version:?} {start}");
        }
    }
}

#[test]
fn an_open_request_gets_the_verdict_of_a_new_one() {
    let on_header = |name: &str, value: &str| {
        denying(&format!(
            "{{when: [{{key: 'request.headers[{name}]', values: [{value}]}}]}}"
        ))
    };
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let request = || request(version, "GET /a/../b", "Upgrade: h2c\r\nX-Team: red\r\n");
        let (mut open, mut head) = request();
        assert_eq!(
            denying_path("/admin").on_request(&mut open, &mut head),
            Step::Forward
        );
        for (changed, is_allowed) in [
            (denying_path("/a"), true),
            (denying_path("/b"), false),
            (on_header("x-team", "red"), false),
            // Policy never sees an offer that is withdrawn.
            (on_header("upgrade", "h2c"), true),
        ] {
            let (mut new, mut head) = request();
            let is_new_allowed = changed.on_request(&mut new, &mut head) == Step::Forward;
            assert_eq!(
                [changed.recheck(&open).is_ok(), is_new_allowed],
                [is_allowed; 2]
            );
        }
    }
}

#[test]
fn only_an_offer_of_websocket_may_be_accepted() {
    let chain = denying_path("/admin");
    let refused = || Err(LocalReply::BAD_GATEWAY);
    for (offer, accepted, expected) in [
        (WEBSOCKET, "WebSocket", Ok(())),
        (WEBSOCKET, "h2c", refused()),
        ("Upgrade: h2c\r\n", "h2c", refused()),
        ("", "websocket", refused()),
    ] {
        let (mut state, mut head) = request(Version::HTTP_11, "GET /", offer);
        assert_eq!(chain.on_request(&mut state, &mut head), Step::Forward);
        assert_eq!(head.contains("upgrade"), offer == WEBSOCKET);
        let mut response = Head::default();
        response.status = 101;
        response.append(b"upgrade", accepted.as_bytes()).unwrap();
        assert_eq!(
            chain.on_response(&mut state, &mut response),
            expected,
            "{offer:?} {accepted}"
        );
    }
}
