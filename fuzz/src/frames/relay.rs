//! The HTTP/2 relay, with h2 behind it, beside h2 alone on the same bytes. If the two could read a
//! message differently, the application would get something other than what was judged.

use std::collections::BTreeSet;
use std::mem;
use std::time::UNIX_EPOCH;

use culvert_http::Simulation;
use culvert_policy::Scratch;
use culvert_proto::Role;
use culvert_proto::h2::PREFACE;
use culvert_proto::head::Head;
use http::Version;

use super::reference::{Purpose, Reference};
use super::script::{
    ACK, Effect, GOAWAY, HEADERS, RST_STREAM, SETTINGS, Unit, WINDOW, blocks, frame, units,
};
use crate::request_text::connections;
use crate::requests::ENGINE;
use crate::wire::pieces;

/// The first byte picks whether the rest is from the client or the application, and whether it is
/// frames or bare header blocks.
pub fn check(input: &[u8]) {
    let Some((&mode, input)) = input.split_first() else {
        return;
    };
    let (role, preface) = match mode & 1 {
        0 => (Role::Server, PREFACE),
        _ => (Role::Client, &[][..]),
    };
    let [settings, ack] = [0, ACK].map(|flags| frame(SETTINGS, flags, 0, &[]));
    let opening = [preface, &settings, &ack].concat();
    let [mut whole, mut cut] = [false, true].map(|cuts| Relayed::new(role, &opening, cuts));
    let mut direct = Some(Reference::new(role, Purpose::Requests, &opening));

    let (mut total, mut refused) = (0, BTreeSet::new());
    for unit in if mode & 2 == 0 {
        units(input)
    } else {
        blocks(input)
    } {
        let (ours, from_pieces) = (whole.receive(&unit.bytes), cut.receive(&unit.bytes));
        // Beyond a window, what passes depends on when credit is returned.
        total += unit.bytes.len();
        if total >= WINDOW as usize || !unit.is_whole {
            direct = None;
            continue;
        }
        assert_eq!(Reading::of(&ours), Reading::of(&from_pieces), "cuts matter");
        if let Some(request) = ours.message.as_ref() {
            assert!(!request.path().starts_with(b"/admin"), "{request:?}");
        }
        if ours.closes_connection || unit.kind == GOAWAY {
            return;
        }
        if ours.refuses_stream {
            refused.insert(unit.stream);
        }
        let Some(mut theirs) = direct.as_mut().map(|it| it.receive(&unit.bytes)) else {
            continue;
        };
        let has_passed =
            !refused.contains(&unit.stream) && Reading::of(&ours) != Reading::default();
        if theirs.refuses_stream || theirs.closes_connection {
            // h2 refuses targets and authorities that are no URI, which policy may have cleaned. It
            // also holds a 204 or a 304 to its length, and refuses the fields that we drop.
            assert!(
                !has_passed || unit.kind == HEADERS,
                "only h2 refuses {unit:x?}"
            );
            direct = None;
        } else if !refused.contains(&unit.stream) {
            theirs.message = theirs.message.map(|head| as_forwarded(head, role));
            assert_eq!(Reading::of(&ours), Reading::of(&theirs), "{unit:x?}");
        }
    }
}

/// The relay, and the h2 that it relays to.
struct Relayed {
    relay: Simulation,
    /// Our role toward the input, which is also the role of `behind`.
    role: Role,
    behind: Reference,
    cuts: bool,
}

impl Relayed {
    fn new(role: Role, opening: &[u8], cuts: bool) -> Self {
        let mut relay = Simulation::new(&ENGINE);
        let behind = match role {
            Role::Server => {
                relay.client_sends(opening);
                let preface = mem::take(&mut relay.upstreams[0].bytes);
                Reference::new(role, Purpose::Requests, &preface)
            }
            Role::Client => {
                relay.upstream_sends(0, opening);
                Reference::new(role, Purpose::Requests, &[])
            }
        };
        let mut this = Self {
            relay,
            role,
            behind,
            cuts,
        };
        assert_eq!(this.receive(&[]), Effect::default());
        this
    }

    /// What h2 reads because of `bytes`, and whether the relay or h2 refuses anything.
    fn receive(&mut self, bytes: &[u8]) -> Effect {
        let pieces: Vec<_> = match self.cuts {
            true => pieces(bytes).collect(),
            false => bytes.chunks(usize::MAX).collect(),
        };
        for piece in pieces {
            self.send(self.role, piece);
            self.relay.save_and_restore();
        }
        let mut effect = Effect::default();
        loop {
            let (client, upstream) = (&mut self.relay.client, &mut self.relay.upstreams[0]);
            let (back, onward) = match self.role {
                Role::Server => (client, upstream),
                Role::Client => (upstream, client),
            };
            let answers = units(&mem::take(&mut back.bytes));
            let relayed = mem::take(&mut onward.bytes);
            // A response to a request that h2 has not seen is the relay's own.
            let is_local = |it: &Unit| {
                self.role == Role::Server && it.kind == HEADERS && effect.message.is_none()
            };
            effect.refuses_stream |= answers
                .iter()
                .any(|it| it.kind == RST_STREAM || is_local(it));
            if back.is_finished || back.is_reset {
                effect.closes_connection = true;
                return effect;
            }
            if relayed.is_empty() && self.behind.sent.is_empty() {
                return effect;
            }
            let read = self.behind.receive(&relayed);
            assert!(
                !read.closes_connection || has_go_away(&relayed),
                "h2 cannot read the relay"
            );
            effect.message = effect.message.or(read.message);
            effect.data.extend(read.data);
            effect.ends_stream |= read.ends_stream;
            let sent = mem::take(&mut self.behind.sent);
            if !sent.is_empty() {
                self.send(self.role.peer(), &sent);
            }
        }
    }

    /// Gives bytes to the side of the relay that has this role.
    fn send(&mut self, role: Role, bytes: &[u8]) {
        match role {
            Role::Server => self.relay.client_sends(bytes),
            Role::Client => self.relay.upstream_sends(0, bytes),
        }
    }
}

fn has_go_away(frames: &[u8]) -> bool {
    units(frames).iter().any(|unit| unit.kind == GOAWAY)
}

/// What the relay should make of a head or trailers that h2 has read.
fn as_forwarded(mut head: Head, role: Role) -> Head {
    if role == Role::Server && head.method().is_empty() {
        head.retain(|field| !ENGINE.writes_header(field.name));
    } else if role == Role::Server {
        let [connection, ..] = connections();
        head.version = Version::HTTP_2;
        let verdict = ENGINE.check_http(&connection, &mut head, UNIX_EPOCH, &mut Scratch::new());
        assert!(verdict.is_allowed(), "{verdict}: {head:?}");
    }
    head
}

/// The part of an [`Effect`] that must not depend on the relay.
#[derive(Debug, Default, PartialEq)]
struct Reading {
    /// The first line, and the fields in the order of their names.
    lines: Vec<(String, String)>,
    data: Vec<u8>,
    ends_stream: bool,
}

impl Reading {
    fn of(effect: &Effect) -> Self {
        let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
        let mut lines = Vec::new();
        if let Some(head) = &effect.message {
            let fields = head.fields().filter(|field| !field.is("x-request-id"));
            lines.extend(fields.map(|field| (text(field.name), text(field.value))));
            let start = [
                head.method(),
                head.host().unwrap_or_default(),
                head.target(),
            ];
            if head.status != 0 || !head.method().is_empty() {
                lines.push((
                    String::new(),
                    format!("{} {:?}", head.status, start.map(text)),
                ));
            }
            lines.sort_by(|a, b| a.0.cmp(&b.0));
            lines.dedup_by(|a, b| a == b && a.0 == "content-length");
        }
        Self {
            lines,
            data: effect.data.clone(),
            ends_stream: effect.ends_stream,
        }
    }
}
