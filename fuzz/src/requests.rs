//! HTTP/1 requests. If we and hyper disagreed on where one ends, the next could go unchecked.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;

use bytes::Bytes;
use culvert_proto::h1::{self, Framing, Malformed};
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use crate::wire::{Socket, pieces, settle};

const NEXT: &[u8] = b"GET /next HTTP/1.1\r\n\r\n";

pub(crate) fn check(mut input: &[u8]) {
    for _ in 0..4 {
        let mut head = Vec::new();
        let whole = h1::read_head(input, &mut head);
        let mut end = 0;
        let first = pieces(input).find_map(|piece| {
            end += piece.len();
            h1::read_head(&input[..end], &mut Vec::new()).transpose()
        });
        assert_eq!(first.transpose(), whole, "cuts change the head");
        let Ok(Some((length, framing))) = whole else {
            return;
        };

        compare_heads(&head);

        let rest = &input[length..];
        let body = follow(framing, [rest]);
        assert_eq!(follow(framing, pieces(rest)), body, "cuts change the body");
        let Ok((length, is_whole)) = body else {
            return;
        };
        let request = [&head, &rest[..length]].concat();
        if !is_whole {
            return assert_eq!(read_with_hyper(&request).0, 0, "hyper ends it sooner");
        }
        match read_with_hyper(&request) {
            (0, is_open) => assert!(!is_open, "hyper waits for more"),
            (count, is_open) => {
                assert_eq!(count, 1, "hyper finds a request inside it");
                let followed = read_with_hyper(&[&request, NEXT].concat());
                assert_eq!(
                    followed,
                    (1 + usize::from(is_open), is_open),
                    "bytes are left"
                );
            }
        }
        input = &rest[length..];
    }
}

/// A request is checked by hyper's reading of its head, and after a change of policy by ours.
fn compare_heads(head: &[u8]) {
    let service = service_fn(|request: Request<Incoming>| {
        let ours = h1::parse_head(head).expect("only hyper can read the head");
        assert_eq!(
            (&ours.method, &ours.uri, ours.version, &ours.headers),
            (
                request.method(),
                request.uri(),
                request.version(),
                request.headers()
            )
        );
        pending::<Result<Response<Empty<Bytes>>, Infallible>>()
    });
    let socket = Socket::default();
    socket.deliver(head);
    let builder = hyper::server::conn::http1::Builder::new();
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let _ = settle(|cx| connection.as_mut().poll(cx));
}

/// How many bytes belong to the body, and whether they finish it.
fn follow<'a>(
    mut framing: Framing,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(usize, bool), Malformed> {
    let lengths = pieces.into_iter().map(|piece| framing.advance(piece));
    Ok((lengths.sum::<Result<_, _>>()?, framing == Framing::Done))
}

/// How many requests hyper reads to their ends, and whether it then keeps the connection.
fn read_with_hyper(bytes: &[u8]) -> (usize, bool) {
    let count = RefCell::new(0);
    let service = service_fn(|request: Request<Incoming>| async {
        if request.into_body().collect().await.is_ok() {
            *count.borrow_mut() += 1;
        }
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    });
    let socket = Socket::default();
    socket.deliver(bytes);
    let connection = hyper::server::conn::http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(TokioIo::new(socket), service);
    let mut connection = pin!(connection);
    let is_open = settle(|cx| connection.as_mut().poll(cx)).is_pending();
    (*count.borrow(), is_open)
}
