//! Dialogues with the relay, on a clock that the test moves.

mod flow;
mod lifetime;
mod requests;

use std::time::Duration;

use culvert_policy::Engine;
use culvert_proto::Role;
use culvert_proto::h2::{
    Frame, FrameReader, HpackDecoder, HpackEncoder, Indexing, PREFACE, Queue, StreamId, flag, kind,
};

use crate::Simulation;

const DENY_ADMIN: &str = "{action: DENY, rules: [{to: [{operation: {paths: [/admin]}}]}]}";
const NOTHING: [&str; 0] = [];
const MS: Duration = Duration::from_millis(1);

fn engine(spec: &str) -> Engine {
    crate::filter::tests::engine(spec)
}

/// The client, or one of the application's connections.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Client,
    App(usize),
}

use End::Client;
const APP: End = End::App(0);

/// A relay that is given each end's frames a byte at a time, and is rebuilt after every byte.
struct Rig {
    relay: Simulation,
    /// The client's comes first.
    ends: Vec<Codec>,
}

struct Codec {
    reader: FrameReader,
    decoder: HpackDecoder,
    encoder: HpackEncoder,
}

impl Rig {
    /// A relay that has the client's preface, and nothing from the application.
    fn connect(policy: &str) -> Self {
        let codec = |role| Codec {
            reader: FrameReader::new(role, 1 << 24),
            decoder: HpackDecoder::new(),
            encoder: HpackEncoder::new(),
        };
        let mut rig = Self {
            relay: Simulation::new(&engine(policy)),
            ends: [Role::Client, Role::Server, Role::Server].map(codec).into(),
        };
        rig.send(Client, |out| {
            out.0.extend(PREFACE);
            out.settings(&[]);
        });
        rig
    }

    /// A relay that has exchanged settings with both ends.
    fn open(policy: &str, settings: &[(u16, u32)]) -> Self {
        let mut rig = Self::connect(policy);
        rig.send(APP, |out| out.settings(settings));
        rig.take(Client);
        rig.take(APP);
        rig
    }

    /// The same, with a POST under way as stream 1, and the head of its response.
    fn streaming() -> Self {
        let mut rig = Self::open(DENY_ADMIN, &[]);
        rig.request(1, "POST /", false);
        rig.head(APP, 1, ":status=200", false);
        assert_eq!(rig.take(APP), ["1 POST /"]);
        assert_eq!(rig.take(Client), ["1 200"]);
        rig
    }

    fn send(&mut self, from: End, write: impl FnOnce(&mut Queue)) {
        let mut frames = Queue::default();
        write(&mut frames);
        // Long runs of data have nothing more to show, and would take long.
        for piece in frames.0.chunks(1 + frames.0.len() / 256 * 64) {
            match from {
                Client => self.relay.client_sends(piece),
                End::App(index) => self.relay.upstream_sends(index, piece),
            }
            self.relay.save_and_restore();
        }
    }

    /// Sends fields that are written as `name=value name=value`.
    fn head(&mut self, from: End, id: StreamId, fields: &str, end: bool) {
        let (encoder, mut block) = (&mut self.codec(from).encoder, Vec::new());
        for (name, value) in fields.split(' ').filter_map(|it| it.split_once('=')) {
            let (name, value) = (name.as_bytes(), value.as_bytes());
            encoder.encode(name, value, Indexing::Allowed, &mut block);
        }
        self.send(from, |out| out.headers(id, end.into(), &block));
    }

    /// Sends a request that is written as `METHOD PATH name=value`.
    fn request(&mut self, id: StreamId, line: &str, end: bool) {
        let (method, rest) = line.split_once(' ').unwrap();
        let fields = format!(":method={method} :scheme=http :authority=app :path={rest}");
        self.head(Client, id, &fields, end);
    }

    fn data(&mut self, from: End, id: StreamId, len: usize, end: bool) {
        self.send(from, |out| {
            for start in (0..len.max(1)).step_by(1 << 14) {
                let piece = vec![b'x'; (len - start).min(1 << 14)];
                let is_last = end && start + piece.len() == len;
                out.frame(kind::DATA, is_last.into(), id, &piece);
            }
        });
    }

    fn credit(&mut self, from: End, id: StreamId, increment: u32) {
        self.send(from, |out| out.window_update(id, increment));
    }

    fn ping(&mut self, from: End) {
        self.send(from, |out| out.frame(kind::PING, 0, 0, b"are you?"));
    }

    fn answer_ping(&mut self, from: End, payload: &[u8; 8]) {
        self.send(from, |out| out.frame(kind::PING, flag::ACK, 0, payload));
    }

    /// A line for each frame that `end` has been sent since it last looked. A run of DATA on one
    /// stream is one line, and the fields that every request has or gains are left out.
    fn take(&mut self, end: End) -> Vec<String> {
        let bytes = std::mem::take(match end {
            Client => &mut self.relay.client.bytes,
            End::App(index) => &mut self.relay.upstreams[index].bytes,
        });
        let (
            Codec {
                reader, decoder, ..
            },
            mut input,
        ) = (self.codec(end), &bytes[..]);
        let (mut lines, mut run) = (Vec::<String>::new(), None);
        let suffix = |end| if end { " end" } else { "" };
        while let Some(frame) = reader.read(&mut input).unwrap() {
            let line = match frame {
                Frame::DataStart { .. } | Frame::Ignored => continue,
                Frame::Data { id, bytes, end } => {
                    let earlier = run.filter(|(on, _, at)| (*on, *at) == (id, lines.len()));
                    let len = bytes.len() + earlier.map_or(0, |(_, len, _)| len);
                    lines.truncate(lines.len() - usize::from(earlier.is_some()));
                    run = Some((id, len, lines.len() + 1));
                    format!("{id} data {len}{}", suffix(end))
                }
                Frame::Headers(block) => {
                    let mut line = block.id.to_string();
                    let describe = |name: &[u8], value: &[u8]| match name {
                        b":scheme" | b":authority" | b"x-request-id" | b"x-forwarded-proto" => {}
                        [b':', ..] => line += &format!(" {}", value.escape_ascii()),
                        _ => line += &format!(" {}={}", name.escape_ascii(), value.escape_ascii()),
                    };
                    decoder.decode(&block.bytes, 1 << 24, describe).unwrap();
                    line + suffix(block.end)
                }
                Frame::Reset(id, code) => format!("{id} reset {code}"),
                Frame::WindowUpdate(id, increment) => format!("{id} credit {increment}"),
                Frame::Settings(settings) => match (settings.max_streams, settings.enables_connect)
                {
                    (None, _) => "settings".into(),
                    (Some(max), false) => format!("settings {max}"),
                    (Some(max), true) => format!("settings {max} connect"),
                },
                Frame::Ping(_) => "ping".into(),
                Frame::PingAck(payload) => format!("pong {}", payload.escape_ascii()),
                Frame::GoAway { last, code, debug } => {
                    let line = format!("goaway {last} {code} {}", debug.escape_ascii());
                    line.trim_end().into()
                }
            };
            lines.push(line);
        }
        lines.retain(|line| !line.starts_with("0 credit"));
        lines
    }

    fn codec(&mut self, end: End) -> &mut Codec {
        match end {
            Client => &mut self.ends[0],
            End::App(index) => &mut self.ends[1 + index],
        }
    }
}
