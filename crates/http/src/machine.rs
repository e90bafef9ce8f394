//! What the driver asks of each protocol, and what it offers in return.

use std::io;
use std::time::Instant;

use culvert_net::{Limit, LimitHits};
use culvert_proto::stats::ResponseFlag;

use crate::Error;
use crate::filter::{Answer, Call, FilterChain, RequestId};
pub(crate) use crate::now::Now;
pub(crate) use crate::outputs::{FIRST_UPSTREAM, Outputs, Side, UpstreamId};

/// Relays one protocol between the client and the application.
///
/// A machine is plain data. It touches no socket and reads no clock, so an open connection can be
/// saved between any two calls. An error resets both sides at once.
pub(crate) trait Machine {
    /// Takes bytes from one side, and returns how many it used. The rest is offered again after
    /// every event, with any later bytes behind it.
    fn handle_data(
        &mut self,
        from: Side,
        bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<usize, Error>;

    fn handle_event(&mut self, event: Event, turn: &mut Turn<'_>) -> Result<(), Error>;

    /// Whether to read more from that side now.
    fn wants_data(&self, from: Side, outputs: &Outputs) -> bool;

    /// When [`Event::Timeout`] is due.
    fn deadline(&self) -> Option<Instant>;

    /// The memory that its own buffers hold.
    fn held_bytes(&self) -> usize;

    /// Ends every request that is still open, because the connection is over.
    fn abort(&mut self, flag: ResponseFlag, turn: &mut Turn<'_>);
}

/// Something that has happened to a connection, besides the arrival of bytes.
#[derive(Debug)]
pub(crate) enum Event {
    /// That side has sent a FIN. All before it has been offered, though some may be unused.
    Ended(Side),
    /// The upstream was reset, and is gone. After a failed write, this waits until what the
    /// application had sent is read.
    UpstreamFailed(UpstreamId, io::ErrorKind),
    /// The upstream could not be dialled, and is gone.
    ConnectFailed(UpstreamId, io::Error),
    /// Some backlog has shrunk.
    Written,
    /// The deadline may have passed.
    Timeout,
    /// The chain has a new policy, under which the connection as such may stay open.
    PolicyChanged,
    /// The proxy has begun to drain.
    Drain,
    /// The call that a request waits for is over.
    Answered(RequestId, Answer),
}

/// What a machine works with for the length of one call.
pub(crate) struct Turn<'a> {
    pub(crate) chain: &'a mut FilterChain,
    pub(crate) outputs: &'a mut Outputs,
    pub(crate) now: Now,
    pub(crate) hits: &'a LimitHits,
    pub(crate) effects: &'a mut Effects,
}

/// What machines have asked of the driver, besides their [`Outputs`].
#[derive(Default)]
pub(crate) struct Effects {
    /// Calls to make, and with `None` to cancel, in order.
    pub(crate) calls: Vec<(RequestId, Option<Call>)>,
    /// The heads that have been judged since other connections last had a turn.
    pub(crate) heads: u32,
    pub(crate) has_progressed: bool,
}

impl Effects {
    /// A token that is not in the cache costs about 24 µs, so this bounds a turn at 1.5 ms.
    const HEADS_PER_TURN: u32 = 64;

    /// A pass over this many streams takes about as long as such a head.
    const STREAMS_PER_HEAD: usize = 256;

    /// Whether a machine has been told to stop until the next turn.
    pub(crate) fn must_yield(&self) -> bool {
        self.heads > Self::HEADS_PER_TURN
    }
}

impl Turn<'_> {
    /// Has the connection's task make a call. [`Event::Answered`] follows.
    pub(crate) fn call(&mut self, id: RequestId, call: Call) {
        self.effects.calls.push((id, Some(call)));
    }

    /// Withdraws a request's call, if it has one.
    pub(crate) fn cancel_call(&mut self, id: RequestId) {
        self.effects.calls.push((id, None));
    }

    /// Counts a head. False means that the machine must return, and leave the rest to a later turn.
    pub(crate) fn take_head(&mut self) -> bool {
        self.effects.heads += 1;
        !self.effects.must_yield()
    }

    /// Counts a pass over so many streams towards [`Effects::must_yield`].
    pub(crate) fn count_pass(&mut self, streams: usize) {
        self.effects.heads += streams.div_ceil(Effects::STREAMS_PER_HEAD) as u32;
    }

    /// Counts a limit that the connection has met.
    pub(crate) fn hit(&self, limit: Limit) {
        self.hits.record(limit);
    }

    /// Notes that payload has moved, so that the connection is not shed as stalled.
    pub(crate) fn note_progress(&mut self) {
        self.effects.has_progressed = true;
    }
}
