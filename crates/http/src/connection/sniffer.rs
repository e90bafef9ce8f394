//! Waits until either side shows what it speaks.
//!
//! Silence decides nothing, however long it lasts. A greeting from the application decides at once,
//! so server-first protocols need no timeout.

use std::io;
use std::time::Instant;

use culvert_codec::codec;
use culvert_net::Limit;
use culvert_proto::sniff::{self, Protocol};
use culvert_proto::stats::ResponseFlag;

use crate::machine::{Event, Machine, Outputs, Side, Turn};
use crate::{Error, limits};

/// Uses no bytes, so that all of them are offered to the machine that follows it.
#[derive(Clone, Default)]
pub(crate) struct Sniffer {
    pub(crate) found: Option<Protocol>,
    /// What the client's bytes count as if no more come. `None` while it has sent none.
    unfinished: Option<Protocol>,
    upstream_bytes: usize,
    deadline: Option<Instant>,
}

impl Sniffer {
    fn on_client_data(&mut self, bytes: &[u8], turn: &Turn<'_>) {
        self.found = sniff::detect(bytes);
        if self.found.is_some() {
            return;
        }
        let is_tls = sniff::starts_tls(bytes);
        self.unfinished = Some(match is_tls {
            true => Protocol::UnreadableTls,
            false => Protocol::Other,
        });
        self.deadline.get_or_insert_with(|| {
            turn.now.instant
                + match !is_tls && turn.chain.allows_opaque() {
                    true => limits::SNIFF_TIME,
                    false => limits::HEAD_TIME,
                }
        });
    }
}

impl Machine for Sniffer {
    fn handle_data(
        &mut self,
        from: Side,
        bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<usize, Error> {
        match from {
            Side::Client => self.on_client_data(bytes, turn),
            Side::Upstream(_) => {
                self.upstream_bytes = bytes.len();
                if sniff::is_greeting(bytes) && self.unfinished != Some(Protocol::UnreadableTls) {
                    self.found = Some(Protocol::Other);
                }
            }
        }
        Ok(0)
    }

    fn handle_event(&mut self, event: Event, turn: &mut Turn<'_>) -> Result<(), Error> {
        match event {
            // A connection on which the client has said nothing needs no refusal in the log.
            Event::Ended(_) if self.unfinished.is_none() && !turn.chain.allows_opaque() => {
                turn.outputs.close();
            }
            Event::Ended(_) => self.found = self.unfinished.take().or(Some(Protocol::Other)),
            Event::UpstreamFailed(_, kind) => return Err(io::Error::from(kind).into()),
            Event::Timeout if self.deadline.is_some_and(|at| at <= turn.now.instant) => {
                if !turn.chain.allows_opaque() {
                    turn.hit(Limit::Deadline);
                }
                self.found = self.unfinished.take();
            }
            _ => {}
        }
        Ok(())
    }

    fn wants_data(&self, from: Side, _: &Outputs) -> bool {
        from == Side::Client || self.upstream_bytes < limits::HEAD_BYTES
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn held_bytes(&self) -> usize {
        0
    }

    fn abort(&mut self, _: ResponseFlag, _: &mut Turn<'_>) {}
}

codec! { struct Sniffer { found, unfinished, upstream_bytes, deadline } }
