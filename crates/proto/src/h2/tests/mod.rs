//! A connection that carries CONNECT, in dialogue with a scripted peer.

use std::time::{Duration, Instant};

use http::StatusCode;

use super::frame::{HEAD_LEN, Head, PREFACE, Queue, flag, kind, setting};
use super::window::FIRST_STREAM_WINDOW;
use super::*;
use crate::Role;
use crate::buffer::{BATCH, Buffer};
use crate::connect::{self, Event, Message, Request};

mod deadlines;
mod framing;
mod limits;
mod message;
mod shrinking;

/// A frame as a test reads it.
#[derive(Debug, PartialEq)]
struct Frame {
    kind: u8,
    flags: u8,
    stream: StreamId,
    payload: Vec<u8>,
}

/// An event that owns its bytes. Data events of a stream that follow each other are joined.
#[derive(Debug, PartialEq)]
enum Seen {
    Data(StreamId, Vec<u8>, bool),
    Request(StreamId, String),
    Response(StreamId, StatusCode),
    Other(Event<'static>),
}

struct Dialogue {
    connection: Connection,
    now: Instant,
}

impl Dialogue {
    /// A connection before the peer's preface.
    fn unstarted(role: Role) -> Self {
        let now = Instant::now();
        Self {
            connection: Connection::new(role, &Config::default(), now),
            now,
        }
    }

    /// A connection that has exchanged default settings.
    fn new(role: Role) -> Self {
        let mut this = Self::unstarted(role);
        let preface = if role == Role::Server { PREFACE } else { b"" };
        this.feed(&[preface, &settings(&[])].concat()).unwrap();
        this.connection.take_queued(&mut Buffer::new(), BATCH);
        this
    }

    /// A connection whose stream 1 has been answered with 200.
    fn open(role: Role) -> Self {
        let mut this = Self::new(role);
        if role == Role::Server {
            this.feed(&connect(1)).unwrap();
            connect::respond(&mut this.connection, 1, &StatusCode::OK.into());
        } else {
            this.request().unwrap();
            this.feed(&headers(1, 0, &[(":status", "200")])).unwrap();
        }
        this.sent();
        this
    }

    fn request(&mut self) -> Option<StreamId> {
        connect::open(
            &mut self.connection,
            &Request {
                authority: "a:1".into(),
                ..Request::default()
            },
            self.now,
        )
    }

    fn feed(&mut self, input: &[u8]) -> Result<Vec<Seen>, Violation> {
        self.feed_in_steps(input, usize::MAX)
    }

    fn feed_in_steps(&mut self, input: &[u8], step: usize) -> Result<Vec<Seen>, Violation> {
        let mut seen = Vec::new();
        for mut piece in input.chunks(step) {
            while let Some(event) = connect::receive(&mut self.connection, &mut piece, self.now)? {
                let next = match (event, seen.last_mut()) {
                    (Event::Data { id, bytes, end }, Some(Seen::Data(last, all, ended)))
                        if id == *last =>
                    {
                        all.extend(bytes);
                        *ended = end;
                        continue;
                    }
                    (Event::Data { id, bytes, end }, _) => Seen::Data(id, bytes.to_vec(), end),
                    (
                        Event::Headers {
                            id,
                            headers: Message::Request(request),
                            ..
                        },
                        _,
                    ) => Seen::Request(id, request.authority),
                    (
                        Event::Headers {
                            id,
                            headers: Message::Response(response),
                            ..
                        },
                        _,
                    ) => Seen::Response(id, response.status),
                    (Event::Reset { id, code }, _) => was_reset(id, code),
                    (Event::Credit { id }, _) => Seen::Other(Event::Credit { id }),
                    (Event::CreditAll, _) => Seen::Other(Event::CreditAll),
                    (Event::GoAway { last }, _) => Seen::Other(Event::GoAway { last }),
                    (Event::Aborted { code }, _) => Seen::Other(Event::Aborted { code }),
                };
                seen.push(next);
            }
            assert!(piece.is_empty());
        }
        Ok(seen)
    }

    /// The frames that the connection has queued.
    fn sent(&mut self) -> Vec<Frame> {
        let mut out = Buffer::new();
        self.connection.take_queued(&mut out, BATCH);
        parse(out.filled())
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }
}

fn was_reset(id: StreamId, code: ErrorCode) -> Seen {
    Seen::Other(Event::Reset { id, code })
}

fn parse(mut bytes: &[u8]) -> Vec<Frame> {
    let next = || {
        let Head {
            len,
            kind,
            flags,
            stream,
        } = Head::decode(bytes.split_off(..HEAD_LEN)?.try_into().unwrap());
        Some(Frame {
            kind,
            flags,
            stream,
            payload: bytes.split_off(..len).unwrap().to_vec(),
        })
    };
    std::iter::from_fn(next).collect()
}

fn written(write: impl FnOnce(&mut Queue)) -> Vec<u8> {
    let mut queue = Queue::default();
    write(&mut queue);
    queue.0
}

fn frame(kind: u8, flags: u8, stream: StreamId, payload: &[u8]) -> Vec<u8> {
    written(|queue| queue.frame(kind, flags, stream, payload))
}

fn data(stream: StreamId, len: usize) -> Vec<u8> {
    frame(kind::DATA, 0, stream, &vec![7; len])
}

fn settings(values: &[(u16, u32)]) -> Vec<u8> {
    written(|queue| queue.settings(values))
}

fn reset(stream: StreamId, code: ErrorCode) -> Vec<u8> {
    written(|queue| queue.reset(stream, code))
}

fn window_update(stream: StreamId, increment: u32) -> Vec<u8> {
    written(|queue| queue.window_update(stream, increment))
}

fn go_away(last: StreamId, code: ErrorCode) -> Vec<u8> {
    written(|queue| queue.go_away(last, code))
}

fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, value) in fields {
        hpack::encode(name.as_bytes(), value.as_bytes(), &mut block);
    }
    block
}

fn headers(stream: StreamId, flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    written(|queue| queue.headers(stream, flags, &block(fields)))
}

const CONNECT: [(&str, &str); 2] = [(":method", "CONNECT"), (":authority", "a:1")];

fn connect(stream: StreamId) -> Vec<u8> {
    headers(stream, 0, &CONNECT)
}
