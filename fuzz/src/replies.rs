//! HTTP/1 replies, as loadgen's parser and the relay read them, beside hyper's client.

use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use culvert_http::Simulation;
use culvert_loadgen::http1::{Events, Parser};
use culvert_loadgen::{Cause, Failure};
use http::Request;
use http_body_util::{BodyExt, Empty};
use httparse::Header;
use hyper_util::rt::TokioIo;

use crate::requests::{ENGINE, FIRST};
use crate::wire::{Socket, pieces, settle};

#[derive(Debug, Default, PartialEq)]
struct Reply {
    status: u16,
    body: Vec<u8>,
    /// hyper overlooks a final `chunked` in a list that is not ASCII.
    has_odd_coding: bool,
}

#[derive(Debug, PartialEq)]
struct Reading {
    reply: Reply,
    length: usize,
    keeps_alive: bool,
}

pub(crate) fn check(input: &[u8]) {
    check_relay(input);
    check_loadgen(input);
}

/// hyper reads the same reply through the relay as without it, unless the relay says that it failed.
fn check_relay(input: &[u8]) {
    let (whole, cut) = (relay([input]), relay(pieces(input)));
    assert_eq!(whole, cut, "cuts change the reply");
    let text = input.to_ascii_lowercase();
    // hyper takes `chunked, identity` for a body without chunks.
    let has_identity = text.windows(8).any(|word| word == b"identity");
    if let (Some(ours), Some(theirs)) = (whole, read_with_hyper(input)) {
        assert!(
            ours == theirs || ours.status == 502 || has_identity || !text.is_ascii(),
            "{ours:?}"
        );
    }
}

/// What hyper reads through the relay. `None` is a reset.
fn relay<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Option<Reply> {
    let mut simulation = Simulation::new(&ENGINE);
    simulation.client_sends(FIRST);
    for piece in pieces.into_iter().chain([&[][..]]) {
        simulation.upstream_sends(0, piece);
        simulation.save_and_restore();
    }
    let client = Some(simulation.client).filter(|client| !client.is_reset)?;
    Some(read_with_hyper(&client.bytes).expect("hyper cannot read what we wrote"))
}

fn check_loadgen(input: &[u8]) {
    let whole = read([input]);
    assert_eq!(read(pieces(input)), whole, "cuts change the reading");
    let Ok(reading) = whole else {
        return;
    };
    // hyper is stricter about a head's form, so it may have no reading.
    if let Some(theirs) = read_with_hyper(input).filter(|_| !reading.reply.has_odd_coding) {
        assert_eq!(reading.reply, theirs);
    }
    if reading.keeps_alive {
        assert_eq!(reading.length, input.len(), "bytes are left");
        let short = read([&input[..input.len() - 1]]);
        assert_eq!(short, Err(Cause::Truncated), "a cut reply counts as whole");
    }
}

/// Reads `pieces`, after which the connection ends.
fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Reading, Cause> {
    let (mut parser, mut reply) = (Parser::new(false), Reply::default());
    for piece in pieces {
        parser.push(piece, &mut reply).map_err(|it| it.cause)?;
    }
    if !parser.is_done() {
        parser.push(&[], &mut reply).map_err(|it| it.cause)?;
    }
    Ok(Reading {
        reply,
        length: parser.length as usize,
        keeps_alive: parser.keeps_alive(),
    })
}

impl Events for Reply {
    fn head(&mut self, status: u16, headers: &[Header<'_>], _: &[u8]) {
        let is_coding = |it: &Header<'_>| it.name.eq_ignore_ascii_case("transfer-encoding");
        self.has_odd_coding = headers
            .iter()
            .any(|it| is_coding(it) && !it.value.is_ascii());
        assert_eq!(std::mem::replace(&mut self.status, status), 0, "two heads");
    }

    fn body(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.body.extend(bytes);
        Ok(())
    }
}

fn read_with_hyper(input: &[u8]) -> Option<Reply> {
    let socket = Socket::default();
    let mut exchange = pin!(async {
        let (mut requests, connection) = hyper::client::conn::http1::Builder::new()
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .handshake(TokioIo::new(socket.clone()))
            .await
            .ok()?;
        let response = requests.send_request(Request::new(Empty::<Bytes>::new()));
        let reply = async {
            let (head, body) = response.await.ok()?.into_parts();
            Some(Reply {
                status: head.status.as_u16(),
                body: body.collect().await.ok()?.to_bytes().into(),
                has_odd_coding: false,
            })
        };
        tokio::join!(connection, reply).1
    });
    // hyper takes no reply before it has sent the request.
    assert!(settle(|cx| exchange.as_mut().poll(cx)).is_pending());
    socket.deliver(input);
    socket.end();
    match settle(|cx| exchange.as_mut().poll(cx)) {
        Poll::Ready(reply) => reply,
        Poll::Pending => panic!("hyper outlasts its connection"),
    }
}
