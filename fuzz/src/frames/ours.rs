//! Our connection, under an owner that accepts every stream and echoes what credit allows.

use std::collections::BTreeMap;
use std::time::Instant;

use culvert_proto::Role;
use culvert_proto::buffer::BATCH;
use culvert_proto::connect::{self, Event, Message, Request};
use culvert_proto::h2::{Config, Connection, ErrorCode, Violation};
use http::StatusCode;

use super::script::{Effect, HEADERS, MAX_STREAMS, REQUESTS, WINDOW, note_refusals, units};
use crate::scratch::with_scratch;

/// The stream whose data is never read.
pub(super) const STALLED: u32 = 3;

pub(super) struct Ours {
    connection: Connection,
    role: Role,
    now: Instant,
    /// The streams that the peer may send on, and whether each has had its head.
    receiving: BTreeMap<u32, bool>,
    /// The highest id that a client has used.
    last_id: u32,
    pub(super) violation: Option<Violation>,
    /// What was sent in the last turn.
    pub(super) sent: Vec<u8>,
}

impl Ours {
    pub(super) fn new(role: Role) -> Self {
        let config = Config {
            stream_window: WINDOW,
            max_frame_size: 1 << 14,
            max_inbound_streams: MAX_STREAMS,
            ..Config::default()
        };
        let now = Instant::now();
        let mut this = Self {
            connection: Connection::new(role, &config, now),
            role,
            now,
            receiving: BTreeMap::new(),
            last_id: 0,
            violation: None,
            sent: Vec::new(),
        };
        let request = Request {
            authority: "a:1".into(),
            ..Request::default()
        };
        for id in REQUESTS.into_iter().filter(|_| role == Role::Client) {
            assert_eq!(connect::open(&mut this.connection, &request, now), Some(id));
            this.receiving.insert(id, false);
            this.last_id = id;
        }
        with_scratch(|out| this.connection.take_queued(out, BATCH));
        this
    }

    pub(super) fn is_receiving(&self, id: u32) -> bool {
        self.receiving.contains_key(&id)
    }

    pub(super) fn is_idle(&self, id: u32) -> bool {
        id > self.last_id
    }

    pub(super) fn has_head(&self, id: u32) -> bool {
        self.receiving.get(&id) == Some(&true)
    }

    /// Takes one unit.
    pub(super) fn receive<'a>(&mut self, pieces: impl IntoIterator<Item = &'a [u8]>) -> Effect {
        let (mut effect, mut carrier, mut all) = (Effect::default(), 0, Vec::new());
        for mut piece in pieces {
            all.extend(piece);
            while self.violation.is_none() {
                match connect::receive(&mut self.connection, &mut piece, self.now) {
                    Ok(Some(event)) => carrier = self.handle(event, &mut effect).unwrap_or(carrier),
                    Ok(None) => {
                        assert!(piece.is_empty(), "input was left");
                        break;
                    }
                    Err(violation) => {
                        self.violation = Some(violation);
                        self.connection.go_away(self.violation);
                    }
                }
            }
        }
        if let Some(unit) = units(&all).first()
            && unit.kind == HEADERS
            && self.role == Role::Server
        {
            self.last_id = self.last_id.max(unit.stream);
        }
        if carrier != STALLED {
            self.connection
                .consume(carrier, effect.data.len(), self.now, |_| true);
        }
        self.send(carrier, effect.data.len());
        note_refusals(&self.sent, &mut effect);
        // A request that is not a CONNECT is answered with no event.
        let is_answered = units(&self.sent).iter().any(|it| it.kind == HEADERS);
        effect.refuses_stream |= is_answered && effect.head.is_none();
        effect
    }

    /// Returns the stream that the event is about.
    fn handle(&mut self, event: Event<'_>, effect: &mut Effect) -> Option<u32> {
        let (id, end) = match event {
            Event::Headers {
                id,
                headers: Message::Request(request),
                end,
            } => {
                assert!(self.is_idle(id), "an id was used twice");
                connect::respond(&mut self.connection, id, &StatusCode::OK.into());
                effect.head = Some((request.authority, request.headers));
                self.receiving.insert(id, true);
                (id, end)
            }
            Event::Headers {
                id,
                headers: Message::Response(response),
                end,
            } => {
                assert_eq!(self.receiving.insert(id, true), Some(false));
                effect.head = Some((response.status.as_str().into(), response.headers));
                (id, end)
            }
            Event::Data { id, bytes, end } => {
                assert!(self.has_head(id), "stray data");
                effect.data.extend(bytes);
                (id, end)
            }
            Event::Reset { id, .. } => {
                self.receiving.remove(&id);
                self.connection.close(id, ErrorCode::CANCEL);
                return None;
            }
            _ => return None,
        };
        if end {
            self.receiving.remove(&id);
            effect.ends_stream = true;
        }
        Some(id)
    }

    fn send(&mut self, id: u32, len: usize) {
        self.sent = with_scratch(|out| {
            self.connection.take_queued(out, BATCH);
            if self.violation.is_none() {
                let limit = out.len() + 2 * len;
                let space = self.connection.payload_space(id, out, limit);
                space.fill(0xec);
                let len = space.len();
                self.connection.send(id, len, out);
            }
            out.filled().to_vec()
        });
    }
}
