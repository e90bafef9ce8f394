//! A gRPC provider, and requests that wait side by side in HTTP/2.

use std::future::poll_fn;
use std::net::TcpListener;
use std::sync::mpsc;

use bytes::Bytes;
use culvert_testkit::api::ext_authz::{
    AttributeContext, CHECK, CheckRequest, CheckResponse, DeniedHttpResponse, HeaderValue,
    HeaderValueOption, HttpRequest, OkHttpResponse, Status,
};
use culvert_testkit::api::grpc::frame;
use h2::server::SendResponse;
use http::{HeaderMap, Response};
use prost::Message;
use tokio::runtime::{Builder, Runtime};

use super::{custom, entry, expect_checks, start};
use crate::harness::frames::{Event, Frames, PREFACE};
use crate::harness::pair::Pair;
use crate::harness::{CLIENT, DEADLINE, SERVER};

const CANCEL: u32 = 8;

/// Hands the test the checks of its first connection.
struct Provider {
    calls: mpsc::Receiver<Call>,
    runtime: Runtime,
}

struct Call {
    attributes: AttributeContext,
    respond: SendResponse<Bytes>,
}

fn guarded(settings: &str) -> (Pair, Provider) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let entry = entry("gate", "Grpc", listener.local_addr().unwrap(), settings);
    listener.set_nonblocking(true).unwrap();
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let (sender, calls) = mpsc::channel();
    runtime.spawn(async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        let (socket, _) = listener.accept().await.unwrap();
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((request, respond))) = connection.accept().await {
            assert_eq!(request.uri().path(), CHECK);
            let (sender, mut body, mut framed) = (sender.clone(), request.into_body(), Vec::new());
            tokio::spawn(async move {
                while let Some(Ok(data)) = body.data().await {
                    body.flow_control().release_capacity(data.len()).unwrap();
                    framed.extend(data);
                }
                let attributes = CheckRequest::decode(&framed[5..])
                    .unwrap()
                    .attributes
                    .unwrap();
                sender
                    .send(Call {
                        attributes,
                        respond,
                    })
                    .unwrap();
            });
        }
    });
    (
        start(&custom("gate", "/private"), &entry),
        Provider { calls, runtime },
    )
}

impl Provider {
    #[track_caller]
    fn next(&self) -> Call {
        self.calls.recv_timeout(DEADLINE).unwrap()
    }
}

impl Call {
    fn http(&self) -> &HttpRequest {
        let request = self.attributes.request.as_ref().unwrap();
        request.http.as_ref().unwrap()
    }

    fn reply(mut self, body: Bytes, status: u16) {
        let mut stream = self
            .respond
            .send_response(Response::new(()), false)
            .unwrap();
        let trailers = HeaderMap::from_iter([("grpc-status".try_into().unwrap(), status.into())]);
        // The proxy may have heard enough.
        let _ = (
            stream.send_data(body, false),
            stream.send_trailers(trailers),
        );
    }
}

fn options(headers: &[(&'static str, &'static str)]) -> Vec<HeaderValueOption> {
    let option = |&(key, value): &(&'static str, &'static str)| HeaderValueOption {
        header: Some(HeaderValue {
            key: key.into(),
            value: value.into(),
            ..HeaderValue::default()
        }),
        ..HeaderValueOption::default()
    };
    headers.iter().map(option).collect()
}

fn allowed(ok: OkHttpResponse) -> Bytes {
    frame(&CheckResponse {
        ok_response: Some(ok),
        ..CheckResponse::default()
    })
}

fn setting(headers: &[(&'static str, &'static str)]) -> OkHttpResponse {
    OkHttpResponse {
        headers: options(headers),
        ..OkHttpResponse::default()
    }
}

fn denied(code: i32, body: impl Into<Bytes>) -> Bytes {
    frame(&CheckResponse {
        status: Some(Status { code: 7 }),
        denied_response: Some(DeniedHttpResponse {
            status: Some(Status { code }),
            headers: options(&[("x-why", "1"), ("content-length", "999"), ("bad name", "")]),
            body: body.into(),
        }),
        ..CheckResponse::default()
    })
}

#[test]
fn the_provider_sees_the_whole_head_and_both_identities_and_its_edits_are_made() {
    let (pair, provider) = guarded("");
    let (mut caller, mut application) = pair.connect();
    caller.send(
        b"POST /private?q=1 HTTP/1.1\r\nHost: app\r\nX-Two: 1\r\nx-two: 2\r\nX-Latin: \xe9a\r\nX-User: root\r\n\
          X-Request-Id: 7\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nx-user: root\r\n\r\n",
    );
    let call = provider.next();
    let peers = [&call.attributes.source, &call.attributes.destination];
    let principals = peers.map(|peer| peer.clone().unwrap().principal);
    assert_eq!(
        principals,
        [CLIENT, SERVER].map(|it| format!("spiffe://{it}"))
    );
    let http = call.http();
    let line = [
        &http.method,
        &http.host,
        &http.path,
        &http.protocol,
        &http.id,
    ];
    assert_eq!(line, ["POST", "app", "/private?q=1", "HTTP/1.1", "7"]);
    let headers = [":authority", ":path", "x-two", "x-latin"].map(|name| &http.headers[name]);
    assert_eq!(headers, ["app", "/private?q=1", "1,2", "!a"]);

    let ok = OkHttpResponse {
        headers_to_remove: vec!["x-latin".into(), "host".into()],
        response_headers_to_add: options(&[("x-quota", "9")]),
        ..setting(&[
            ("X-User", "ann"),
            (":path", "/admin"),
            ("content-length", "5"),
        ])
    };
    call.reply(allowed(ok), 0);
    let seen = application.serve();
    assert_eq!(seen.start_line(), "POST /private?q=1 HTTP/1.1");
    let headers = ["x-user", "host", "x-latin", "content-length"].map(|name| seen.header(name));
    assert_eq!(headers, [Some("ann"), Some("app"), None, None]);
    assert!(!format!("{seen:?}").contains("root"), "{seen:?}");
    assert_eq!(caller.message().header("x-quota"), Some("9"));
}

#[test]
fn only_a_failure_of_the_provider_itself_fails_open() {
    let (pair, provider) = guarded("failOpen: true, statusOnError: 500");
    let (mut caller, mut application) = pair.connect();
    let new_query = OkHttpResponse {
        query_parameters_to_remove: vec!["key".into()],
        ..OkHttpResponse::default()
    };
    for (body, grpc_status, status) in [
        (denied(401, "who?"), 0, 401),
        (denied(0, ""), 14, 403),
        (denied(100, ""), 0, 403),
        (denied(401, vec![b'x'; 200_000]), 0, 500),
        (
            allowed(setting(&[("x-user", "a\r\nx-role: admin")])),
            0,
            500,
        ),
        (allowed(new_query), 0, 500),
        (Bytes::from_static(b"\0\0\0\0\x01\xff"), 0, 500),
        (Bytes::new(), 14, 200),
    ] {
        caller.send_get("/private");
        provider.next().reply(body, grpc_status);
        if status == 200 {
            application.serve();
        }
        let response = caller.message();
        assert_eq!(response.status(), status);
        if status == 401 {
            assert_eq!(
                (response.header("x-why"), &*response.body),
                (Some("1"), "who?")
            );
        }
    }
    expect_checks(&pair, "denied", 3);
    expect_checks(&pair, "failed", 4);
    expect_checks(&pair, "failed_open", 1);
}

#[test]
fn a_forged_depth_does_not_make_it_fail_open() {
    let (pair, provider) = guarded("failOpen: true");
    let (mut caller, mut application) = pair.connect();
    caller.send("GET /private HTTP/1.1\r\nHost: app\r\nX-Culvert-Check-Depth: 2\r\n\r\n");
    // So answers the provider's own proxy, if a CUSTOM policy there would nest one check more.
    provider.next().reply(Bytes::new(), 7);
    expect_checks(&pair, "failed", 1);
    assert_eq!(caller.message().status(), 403);
    drop(caller);
    application.expect_nothing();
}

#[test]
fn an_appended_value_is_joined_to_the_callers() {
    let (pair, provider) = guarded("");
    let (mut caller, mut application) = pair.connect();
    caller.send("GET /private HTTP/1.1\r\nHost: app\r\nX-User: root\r\n\r\n");
    let mut ok = setting(&[("x-user", "ann"), ("x-team", "blue"), ("host", "other")]);
    ok.headers.iter_mut().for_each(|it| it.append = Some(true));
    provider.next().reply(allowed(ok), 0);
    let seen = application.serve();
    let headers = ["x-user", "x-team", "host"].map(|name| seen.header(name));
    assert_eq!(headers, ["root,ann", "blue", "app"].map(Some));
}

#[test]
fn in_http2_only_its_own_stream_waits_and_a_reset_cancels_the_call() {
    let (pair, provider) = guarded("");
    let (caller, application) = pair.connect();
    let (mut caller, mut application) = (Frames::client(caller), Frames::server(application));
    let [slow, refused, mut cancelled] = [1, 3, 5].map(|stream| {
        caller.request(
            stream,
            "POST",
            "/private",
            &[("content-type", "application/grpc")],
            false,
        );
        caller.data(stream, "held", true);
        provider.next()
    });
    assert_eq!(slow.http().protocol, "HTTP/2");
    caller.request(7, "GET", "/public", &[], true);
    application.wire.expect(PREFACE);
    assert_eq!(application.next().field(":path"), Some("/public"));

    caller.reset(5, CANCEL);
    let reset = poll_fn(|cx| cancelled.respond.poll_reset(cx));
    let reset = (provider.runtime).block_on(async { tokio::time::timeout(DEADLINE, reset).await });
    assert_eq!(reset.unwrap().unwrap(), h2::Reason::CANCEL);

    refused.reply(denied(401, "100% no\n"), 0);
    let response = caller.next();
    let fields = ["grpc-status", "grpc-message", "x-why"].map(|name| response.field(name));
    assert_eq!(fields, [Some("16"), Some("100%25 no"), Some("1")]);

    slow.reply(allowed(setting(&[("X-User", "ann")])), 0);
    assert_eq!(application.next().field("x-user"), Some("ann"));
    assert_eq!(application.next(), Event::data(3, "held", true));
}
