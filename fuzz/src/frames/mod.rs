//! HTTP/2 frames and header blocks: our connection beside h2, on the same bytes.

mod ours;
mod reference;
pub(crate) mod relay;
mod script;

use std::collections::BTreeMap;

use culvert_proto::Role;
use culvert_proto::h2::Violation;
use http::uri::Authority;

use self::ours::Ours;
use self::reference::{Purpose, Reference};
use self::script::{
    ACK, Effect, GOAWAY, HEADERS, SETTINGS, Unit, WINDOW, WINDOW_UPDATE, blocks, frame, units,
};
use crate::wire::pieces;

/// HTTP/2. The first byte picks our role, and whether frames or bare header blocks follow.
pub fn check(input: &[u8]) {
    let Some((&mode, input)) = input.split_first() else {
        return;
    };
    let (role, preface) = match mode & 1 {
        0 => (Role::Server, &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..]),
        _ => (Role::Client, &[][..]),
    };
    let units = match mode & 2 {
        0 => units(input),
        _ => blocks(input),
    };
    let opening = [
        preface,
        &frame(SETTINGS, 0, 0, &[]),
        &frame(SETTINGS, ACK, 0, &[]),
    ]
    .concat();

    let (mut whole, mut cut) = (Ours::new(role), Ours::new(role));
    whole.receive([&*opening]);
    cut.receive(pieces(&opening));
    let mut reference = Some(Reference::new(role, Purpose::Tunnel, &opening));
    let mut received = BTreeMap::<u32, usize>::new();
    for unit in &units {
        let id = unit.stream;
        let is_on_closed_stream = id != 0 && !whole.is_receiving(id) && !whole.is_idle(id);
        let is_trailers = unit.kind == HEADERS && whole.has_head(id);
        let ours = whole.receive([&*unit.bytes]);
        assert_eq!(cut.receive(pieces(&unit.bytes)), ours, "cuts matter");
        assert_eq!(cut.violation, whole.violation);
        assert_eq!(cut.sent, whole.sent);

        let total = received.entry(id).or_default();
        *total += ours.data.len();
        assert!(id != ours::STALLED || *total <= WINDOW as usize);

        // The two return credit at different moments.
        let is_comparable = unit.is_whole && *total + unit.bytes.len() < WINDOW as usize;
        if let Some(theirs) = reference.as_mut().filter(|_| is_comparable) {
            let theirs = theirs.receive(&unit.bytes);
            let case = Case {
                role,
                unit,
                is_on_closed_stream,
                is_trailers,
                has_echoed: received.values().any(|&len| len > 0),
                violation: whole.violation,
                ours: &ours,
                theirs: &theirs,
            };
            if !case.compare() {
                reference = None;
            }
        } else {
            reference = None;
        }
        if ours.closes_connection {
            return;
        }
    }
}

#[derive(Debug)]
struct Case<'a> {
    role: Role,
    unit: &'a Unit,
    is_on_closed_stream: bool,
    is_trailers: bool,
    has_echoed: bool,
    violation: Option<Violation>,
    ours: &'a Effect,
    theirs: &'a Effect,
}

impl Case<'_> {
    /// Both must read the same, or both refuse. Returns whether they are still in step.
    fn compare(&self) -> bool {
        let (ours, theirs) = (self.ours, self.theirs);
        let refuses = |effect: &Effect| effect.refuses_stream || effect.closes_connection;
        if self.unit.kind == GOAWAY || self.gives_length() {
            return false;
        }
        match (refuses(ours), refuses(theirs)) {
            (true, true) => !ours.closes_connection && !theirs.closes_connection,
            (false, false) => {
                assert!(ours == theirs, "the readings differ: {self:x?}");
                true
            }
            (true, false) => {
                assert!(self.we_are_stricter(), "only we refuse: {self:x?}");
                false
            }
            (false, true) => {
                assert!(self.h2_is_stricter(), "only h2 refuses: {self:x?}");
                false
            }
        }
    }

    /// h2 holds a stream to its `content-length`, which means nothing on a tunnel.
    fn gives_length(&self) -> bool {
        let mut heads = self.ours.head.iter();
        heads.any(|(_, fields)| fields.contains_key("content-length"))
    }

    fn we_are_stricter(&self) -> bool {
        let is_limit = matches!(
            self.violation,
            Some(Violation::Flood | Violation::HeadersTooLarge)
        );
        // h2 takes a response with no status for a 200, and ignores a request's fields in one.
        let is_odd_response =
            self.role == Role::Client && self.unit.kind == HEADERS && self.ours.refuses_stream;
        is_limit || is_odd_response || self.is_trailers || self.is_on_closed_stream
    }

    fn h2_is_stricter(&self) -> bool {
        // We keep no record of closed streams, and drop what comes on them.
        let is_dropped = self.is_on_closed_stream && *self.ours == Effect::default();
        // The proxy parses the authority itself, as an address or a service's name.
        let mut heads = self.ours.head.iter().filter(|_| self.role == Role::Server);
        let has_odd_authority = heads.any(|(text, _)| text.parse::<Authority>().is_err());
        // Only we send data, which leaves our windows further from overflowing.
        let is_credit = self.has_echoed && matches!(self.unit.kind, SETTINGS | WINDOW_UPDATE);
        is_dropped || is_credit || has_odd_authority || self.has_setting_that_we_ignore()
    }

    /// An acknowledgement too many, or a value for extended CONNECT (RFC 8441).
    fn has_setting_that_we_ignore(&self) -> bool {
        let mut settings = self.unit.bytes[9..].chunks(6);
        self.unit.kind == SETTINGS
            && (self.unit.bytes[4] & ACK != 0 || settings.any(|it| it.starts_with(&[0, 8])))
    }
}
