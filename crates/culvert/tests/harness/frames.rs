//! An HTTP/2 peer that sends exactly the frames it is told to, including those a library would not.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::wire::Wire;

pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const PRIORITY: u8 = 2;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const WINDOW_UPDATE: u8 = 8;
pub(crate) const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

pub(crate) type Fields = Vec<(String, String)>;

/// A frame that matters to a request.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Headers {
        stream: u32,
        fields: Fields,
        end: bool,
    },
    Data {
        stream: u32,
        text: String,
        end: bool,
    },
    Reset {
        stream: u32,
        code: u32,
    },
    GoAway {
        code: u32,
    },
    Closed,
}

impl Event {
    pub(crate) fn data(stream: u32, text: &str, end: bool) -> Self {
        Self::Data {
            stream,
            text: text.into(),
            end,
        }
    }

    /// A field of a header block. Any other event fails the test.
    #[track_caller]
    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        let Self::Headers { fields, .. } = self else {
            panic!("expected headers, got {self:?}");
        };
        fields
            .iter()
            .find(|(found, _)| found == name)
            .map(|(_, value)| value.as_str())
    }
}

pub(crate) struct Frames<S = TcpStream> {
    pub(crate) wire: Wire<S>,
    decoder: loona_hpack::Decoder<'static>,
}

impl<S: Read + Write> Frames<S> {
    pub(crate) fn client(mut wire: Wire<S>) -> Self {
        wire.offer([PREFACE, &frame(SETTINGS, 0, 0, &[])].concat());
        Self {
            wire,
            decoder: loona_hpack::Decoder::new(),
        }
    }

    /// Sends SETTINGS before it has heard anything, as most servers do.
    pub(crate) fn server(mut wire: Wire<S>) -> Self {
        wire.offer(frame(SETTINGS, 0, 0, &[]));
        Self {
            wire,
            decoder: loona_hpack::Decoder::new(),
        }
    }

    /// Both ends of one connection, past its preface.
    pub(crate) fn pair(caller: Wire<S>, mut application: Wire<S>) -> (Self, Self) {
        let caller = Self::client(caller);
        application.expect(PREFACE);
        (caller, Self::server(application))
    }

    pub(crate) fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.wire.offer(frame(kind, flags, stream, payload));
    }

    pub(crate) fn headers(&mut self, stream: u32, fields: &[(&str, &str)], end: bool) {
        self.send(HEADERS, END_HEADERS | u8::from(end), stream, &block(fields));
    }

    /// Opens a stream with the usual pseudo-headers, followed by `more`.
    pub(crate) fn request(
        &mut self,
        stream: u32,
        method: &str,
        path: &str,
        more: &[(&str, &str)],
        end: bool,
    ) {
        let pseudo = [
            (":method", method),
            (":scheme", "http"),
            (":authority", "app"),
            (":path", path),
        ];
        self.headers(stream, &[&pseudo, more].concat(), end);
    }

    pub(crate) fn data(&mut self, stream: u32, text: &str, end: bool) {
        self.send(DATA, end.into(), stream, text.as_bytes());
    }

    pub(crate) fn reset(&mut self, stream: u32, code: u32) {
        self.send(RST_STREAM, 0, stream, &code.to_be_bytes());
    }

    /// The next event. SETTINGS and PING are acknowledged on the way.
    #[track_caller]
    pub(crate) fn next(&mut self) -> Event {
        let number = |bytes: &[u8]| u32::from_be_bytes(bytes[..4].try_into().unwrap());
        while self.wire.has_more() {
            let head = self.wire.receive(9);
            let (kind, flags, stream) = (head[3], head[4], number(&head[5..]));
            let payload = self.wire.receive(number(&head) as usize >> 8);
            let end = flags & END_STREAM != 0;
            match kind {
                DATA => return Event::data(stream, &String::from_utf8_lossy(&payload), end),
                HEADERS => {
                    let text = |bytes| String::from_utf8(bytes).unwrap();
                    let fields = self.decoder.decode(&payload).unwrap().into_iter();
                    let fields = fields
                        .map(|(name, value)| (text(name), text(value)))
                        .collect();
                    return Event::Headers {
                        stream,
                        fields,
                        end,
                    };
                }
                RST_STREAM => {
                    return Event::Reset {
                        stream,
                        code: number(&payload),
                    };
                }
                GOAWAY => {
                    return Event::GoAway {
                        code: number(&payload[4..]),
                    };
                }
                SETTINGS if flags & ACK == 0 => self.send(SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => self.send(PING, ACK, 0, &payload),
                _ => {}
            }
        }
        Event::Closed
    }
}

pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Encodes fields as HPACK literals, with no table and no checks.
pub(crate) fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, value) in fields {
        block.push(0);
        for text in [name, value] {
            block.extend(loona_hpack::encoder::encode_integer(text.len(), 7));
            block.extend(text.as_bytes());
        }
    }
    block
}
