//! The chain alone, with no socket and no runtime.

use std::time::UNIX_EPOCH;

use culvert_policy::{Connection, Engine, Options, Resources, Workload};
use culvert_proto::h1::parse_head;
use culvert_yaml::File;
use http::request::Parts;
use http::{Response, StatusCode, Version};

use super::{FilterChain, Received, RequestState, Step};
use crate::local_reply::LocalReply;
use crate::{ConnectionInfo, Metrics};

const WEBSOCKET: &str = "Connection: upgrade\r\nUpgrade: websocket\r\n";

/// A chain whose policy has one DENY rule.
fn denying(rule: &str) -> FilterChain {
    let text = format!(
        "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\n\
         metadata: {{name: p, namespace: foo}}\nspec: {{action: DENY, rules: [{rule}]}}"
    );
    let resources = Resources::parse(&[File::new("p.yaml", text)], &Options::default()).unwrap();
    let workload = Workload {
        namespace: "foo".into(),
        ..Workload::default()
    };
    let (source, destination) = (([192, 0, 2, 1], 5000).into(), ([192, 0, 2, 2], 80).into());
    FilterChain {
        engine: Engine::compile(&resources, &[], &workload),
        info: ConnectionInfo {
            connection: Connection::new([192, 0, 2, 1].into(), destination),
            source,
            destination,
            identity: None,
            metrics: Metrics::new(&prometheus::Registry::new()).unwrap(),
        },
    }
}

fn denying_path(path: &str) -> FilterChain {
    denying(&format!("{{to: [operation: {{paths: [{path}]}}]}}"))
}

fn request(version: Version, start: &str, headers: &str) -> (RequestState, Parts) {
    let raw_head = format!("{start} HTTP/1.1\r\nHost: app\r\n{headers}\r\n").into_bytes();
    let mut head = parse_head(&raw_head).unwrap();
    head.version = version;
    let received = match version {
        Version::HTTP_2 => Received::Http2,
        _ => Received::Http1 {
            raw_head,
            has_body: false,
        },
    };
    (RequestState::new(1, &head, received, UNIX_EPOCH), head)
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
                Step::Forward => Ok(head.uri.path()),
                Step::Reply(reply) => Err(reply.status),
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
    let refused = || Step::Reply(LocalReply::BAD_GATEWAY);
    for (offer, accepted, expected) in [
        (WEBSOCKET, "WebSocket", Step::Forward),
        (WEBSOCKET, "h2c", refused()),
        ("Upgrade: h2c\r\n", "h2c", refused()),
        ("", "websocket", refused()),
    ] {
        let (mut state, mut head) = request(Version::HTTP_11, "GET /", offer);
        assert_eq!(chain.on_request(&mut state, &mut head), Step::Forward);
        assert_eq!(head.headers.contains_key("upgrade"), offer == WEBSOCKET);
        let response = Response::builder().status(101).header("upgrade", accepted);
        let (response, ()) = response.body(()).unwrap().into_parts();
        assert_eq!(
            chain.on_response(&state, &response),
            expected,
            "{offer:?} {accepted}"
        );
    }
}
