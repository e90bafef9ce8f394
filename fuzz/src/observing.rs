//! Observing a connection: it passes every byte as it came, and finds the same requests however
//! they are cut.
//!
//! The input is a dialogue. The client speaks first, and `~~` hands the word to the other side.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use culvert_http::{ConnectionInfo, Metrics, Names, Observed, Observer, RequestReporter};
use culvert_net::{Io, RelayLimits};
use culvert_policy::{Connection, Engine, Options, Resources, Workload};
use culvert_proto::Role;
use culvert_proto::head::Head;
use culvert_proto::observe::{Detail, Event, Parser, Turn};
use culvert_proto::sniff;
use culvert_proto::stats::RequestStats;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::wire::{Socket, pieces, settle};

/// Follows a dialogue directly, and again through an observed socket.
pub fn check(input: &[u8]) {
    let (turns, now) = (turns(input), Instant::now());
    let expected = follow_whole(&turns, now);
    for from in [Role::Client, Role::Server] {
        let sent = turns.iter().filter(|it| it.0 == from).map(|it| it.1.len());
        let counted = expected.iter().map(|stats| match from {
            Role::Client => stats.request_bytes as usize,
            Role::Server => stats.response_bytes as usize,
        });
        assert!(counted.sum::<usize>() <= sent.sum(), "bytes count twice");
    }
    let found = relay_in_pieces(&turns)
        .into_iter()
        .map(|stats| RequestStats {
            started: now,
            ..stats
        });
    assert_eq!(Vec::from_iter(found), expected, "cuts change the requests");
}

fn turns(mut input: &[u8]) -> Vec<(Role, &[u8])> {
    let (mut turns, mut from) = (Vec::new(), Role::Client);
    while let Some(end) = input.windows(2).position(|two| two == b"~~") {
        turns.push((from, &input[..end]));
        (input, from) = (&input[end + 2..], from.peer());
    }
    turns.push((from, input));
    turns
}

fn follow_whole(turns: &[(Role, &[u8])], now: Instant) -> Vec<RequestStats> {
    let (mut parser, mut all) = (Parser::new(Detail::Outcomes), Vec::new());
    let turn = &mut Turn {
        now,
        head: &mut Head::default(),
        on_event: &mut |event| {
            if let Event::Complete(stats, _) = event {
                all.push(*stats);
            }
        },
    };
    for &(from, bytes) in turns {
        parser = parser.clone();
        if parser.handle_data(from, bytes, turn).is_err() {
            assert_eq!(parser.held_bytes(), 0, "memory outlasts a stop");
        }
    }
    parser.handle_end(Role::Server, turn);
    parser.close(Role::Client, turn);
    all
}

fn relay_in_pieces(turns: &[(Role, &[u8])]) -> Vec<RequestStats> {
    let (socket, found) = (Socket::default(), Found::default());
    let limits = Arc::<RelayLimits>::default();
    let observer = observer(found.clone(), limits.clone());
    let mut observed = Observed::server(ShortWrites(socket.clone()), Some(observer));
    let read = |observed: &mut Observed<ShortWrites>, expected: &[u8]| {
        let mut space = vec![0; expected.len() + 1];
        let mut buf = ReadBuf::new(&mut space);
        let result = settle(|cx| Pin::new(&mut *observed).poll_read(cx, &mut buf));
        assert!(matches!(result, Poll::Ready(Ok(()))), "a read is held up");
        assert_eq!(buf.filled(), expected, "a read is changed");
    };
    let mut sent = Vec::new();
    for &(from, bytes) in turns.iter().filter(|it| !it.1.is_empty()) {
        if from == Role::Client {
            pieces(bytes).for_each(|piece| write(&mut observed, &socket, piece));
            sent.extend_from_slice(bytes);
            continue;
        }
        // What a server says unasked is judged by the size of its first write.
        let all = match sniff::detect(&sent) {
            Some(_) => Vec::from_iter(pieces(bytes)),
            None => vec![bytes],
        };
        for piece in all {
            socket.deliver(piece);
            read(&mut observed, piece);
        }
    }
    socket.end();
    read(&mut observed, b"");
    drop(observed);
    assert_eq!(limits.memory.held(), 0, "memory stays charged");
    found.0.take()
}

fn write(observed: &mut Observed<ShortWrites>, socket: &Socket, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (front, back) = bytes.split_at(bytes.len() / 3);
        let result = settle(|cx| match bytes.len() % 2 {
            0 => Pin::new(&mut *observed).poll_write(cx, bytes),
            _ => Pin::new(&mut *observed).poll_write_vectored(cx, &[front, back].map(IoSlice::new)),
        });
        let Poll::Ready(Ok(len @ 1..)) = result else {
            panic!("a write is held up or refused");
        };
        assert_eq!(socket.take_written(), bytes[..len], "a write is changed");
        bytes = &bytes[len..];
    }
}

/// With every option on.
fn observer(found: Found, limits: Arc<RelayLimits>) -> Box<Observer> {
    thread_local! {
        static METRICS: Arc<Metrics> = Metrics::new(&Default::default()).unwrap();
    }
    let (source, destination) = (([192, 0, 2, 1], 5000).into(), ([192, 0, 2, 2], 80).into());
    let info = ConnectionInfo {
        connection: Connection::new([192, 0, 2, 1].into(), destination),
        source,
        destination,
        identity: None,
        metrics: METRICS.with(Arc::clone),
        reporter: Box::new(found),
    };
    let resources = Resources::empty(&Options::default());
    let engine = Engine::compile(&resources, &[], &Workload::default());
    Observer::new(info, Some(Box::new(move || engine.clone())), limits)
}

#[derive(Clone, Default)]
struct Found(Rc<RefCell<Vec<RequestStats>>>);

impl RequestReporter for Found {
    fn count(&self, stats: &RequestStats, _: Duration) {
        self.0.borrow_mut().push(*stats);
    }

    fn counts_requests(&self) -> bool {
        true
    }

    fn logs_requests(&self) -> bool {
        true
    }

    fn names(&self) -> Names<'_> {
        Names::default()
    }
}

/// Takes the first half of each write.
struct ShortWrites(Socket);

impl Io for ShortWrites {
    fn reset_on_drop(&mut self) {
        panic!("the connection is cut");
    }

    fn close_on_drop(&mut self) {}
}

impl AsyncRead for ShortWrites {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for ShortWrites {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, &bytes[..bytes.len().div_ceil(2)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write(cx, &Vec::from_iter(bufs.iter().flat_map(|it| it.to_vec())))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        panic!("the connection is ended");
    }
}
