//! The HTTP/1 relay, in front of hyper. If the two disagreed on where a request ends, the next
//! could go unchecked.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use culvert_http::Simulation;
use culvert_policy::{Engine, Options, Resources, Scratch, Workload};
use culvert_proto::h1::{self, Framing, MAX_HEADERS};
use culvert_proto::head::Head;
use culvert_yaml::File;
use http::{HeaderMap, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use crate::request_text::connections;
use crate::wire::{Socket, pieces, settle};

/// Makes the connection HTTP/1, whatever follows.
pub(crate) const FIRST: &[u8] = b"GET /first HTTP/1.1\r\nHost: a\r\n\r\n";

pub(crate) static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let policy = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\n\
        metadata: {name: p, namespace: foo}\n\
        spec: {action: DENY, rules: [to: [operation: {paths: ['/admin*']}]]}";
    let resources = Resources::parse(&[File::new("p.yaml", policy)], &Options::default());
    let workload = Workload {
        namespace: "foo".into(),
        ..Workload::default()
    };
    Engine::compile(&resources.unwrap(), &[], &workload)
});

/// A request in a form that both sides can give.
#[derive(Debug, PartialEq)]
struct Message {
    line: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

pub(crate) fn check(input: &[u8]) {
    compare_with_httparse(input);
    let input = &[FIRST, input].concat();
    let (allowed, is_all_allowed) = judge(input);
    let (whole, cut) = (relay([&input[..]]), relay(pieces(input)));
    for (served, may_stop) in [(&whole, false), (&cut, !is_all_allowed)] {
        assert_eq!(
            served[..],
            allowed[..served.len()],
            "hyper reads other requests"
        );
        // A refusal closes the connection if its body has yet to come.
        assert!(
            may_stop || served.len() == whole.len(),
            "cuts change the requests"
        );
    }
    if let Some(lost) = allowed.get(whole.len()) {
        let said = |word: &[u8]| {
            input
                .to_ascii_lowercase()
                .windows(word.len())
                .any(|it| it == word)
        };
        // hyper refuses some bytes in a query and in trailers that other servers take.
        let is_odd =
            lost.line.split(' ').nth(1).unwrap().parse::<Uri>().is_err() || !lost.line.is_ascii();
        assert!(
            is_odd || said(b"close") || said(b"http/1.0"),
            "a request is lost: {lost:?}"
        );
    }
}

/// Our parser takes what httparse does, to the same result. It also joins folded lines.
fn compare_with_httparse(input: &[u8]) {
    let (mut headers, mut ours) = ([httparse::EMPTY_HEADER; MAX_HEADERS], Head::default());
    let mut theirs = httparse::Request::new(&mut headers);
    match (h1::parse_request(input, &mut ours), theirs.parse(input)) {
        (Ok(Some(length)), Ok(status)) => {
            assert_eq!(status, httparse::Status::Complete(length));
            assert_eq!(ours.method(), theirs.method.unwrap().as_bytes());
            assert!(ours.authority().is_some() || ours.target() == theirs.path.unwrap().as_bytes());
            let fields = theirs
                .headers
                .iter()
                .map(|it| (it.name.as_bytes(), it.value));
            assert!(ours.fields().map(|it| (it.name, it.value)).eq(fields));
        }
        (Ok(Some(length)), Err(_)) => {
            let is_folded = input[..length]
                .windows(2)
                .any(|it| matches!(it, b"\n " | b"\n\t"));
            // httparse also wants a target in UTF-8.
            assert!(
                is_folded || str::from_utf8(&input[..length]).is_err(),
                "only we take it"
            );
        }
        (_, Ok(httparse::Status::Complete(_))) => {
            assert!(
                theirs.path.unwrap().contains("://"),
                "only httparse takes it"
            );
        }
        _ => {}
    }
}

/// The whole requests that policy allows, as it leaves them, and whether it refused none.
fn judge(mut input: &[u8]) -> (Vec<Message>, bool) {
    let ([connection, ..], mut scratch) = (connections(), Scratch::new());
    let (mut allowed, mut is_all_allowed) = (Vec::new(), true);
    while let Some((mut head, body)) = take_request(&mut input) {
        let is_valid = head.method() != b"CONNECT" && head.path().is_ascii();
        let framing = Framing::of_request(&head).unwrap();
        if !is_valid
            || !(ENGINE.check_http(&connection, &mut head, UNIX_EPOCH, &mut scratch)).is_allowed()
        {
            is_all_allowed = false;
            continue;
        }
        assert!(!head.path().starts_with(b"/admin"));
        framing.declare(&mut head).unwrap();
        let [method, target] = [head.method(), head.target()].map(String::from_utf8_lossy);
        let fields = head
            .fields()
            .map(|it| (it.name.try_into().unwrap(), it.value.try_into().unwrap()));
        let line = format!("{method} {target} {:?}", head.version);
        allowed.push(message(line, fields.collect(), body));
    }
    (allowed, is_all_allowed)
}

fn take_request(input: &mut &[u8]) -> Option<(Head, Vec<u8>)> {
    let (mut head, mut body) = (Head::default(), Vec::new());
    *input = &input[h1::parse_request(input, &mut head).ok()??..];
    let mut framing = Framing::of_request(&head).ok()?;
    while !matches!(framing, Framing::Done | Framing::TrailerStart) {
        input.first()?;
        body.extend(framing.decode(input).ok()?);
    }
    if framing == Framing::TrailerStart {
        h1::parse_trailers(input, &mut Head::default()).ok()??;
        *input = &input[framing.advance(input).ok()?..];
    }
    Some((head, body))
}

fn message(line: String, mut headers: HeaderMap, body: Vec<u8>) -> Message {
    // The first is random, and the others are for the filter of upgrades to decide.
    for name in ["x-request-id", "upgrade", "http2-settings"] {
        headers.remove(name);
    }
    Message {
        line,
        headers,
        body,
    }
}

/// The requests that hyper reads to their ends, and answers, behind the relay.
fn relay<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Message> {
    let served = RefCell::new(Vec::new());
    let service = service_fn(|request: Request<Incoming>| async {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes().into();
        let line = format!("{} {} {:?}", head.method, head.uri, head.version);
        served.borrow_mut().push(message(line, head.headers, body));
        hyper::Result::Ok(Response::new(Empty::<Bytes>::new()))
    });
    let (socket, mut simulation) = (Socket::default(), Simulation::new(&ENGINE));
    let connection = hyper::server::conn::http1::Builder::new()
        .auto_date_header(false)
        .max_headers(2 * MAX_HEADERS)
        .serve_connection(TokioIo::new(socket.clone()), service);
    let (mut connection, mut is_open) = (pin!(connection), true);
    for piece in pieces {
        simulation.client_sends(piece);
        simulation.save_and_restore();
        while is_open && !simulation.upstreams[0].bytes.is_empty() {
            socket.deliver(&std::mem::take(&mut simulation.upstreams[0].bytes));
            is_open = settle(|cx| connection.as_mut().poll(cx)).is_pending();
            for byte in socket.take_written().chunks(7) {
                simulation.upstream_sends(0, byte);
            }
        }
    }
    served.take()
}
