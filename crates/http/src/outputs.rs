//! What a protocol's machine wants written to each side, and done with it.

use std::mem;

use culvert_codec::codec;
use smallvec::{SmallVec, smallvec};

use crate::{Error, pool};

/// Numbers the connections to the application that one client's connection has had.
pub(crate) type UpstreamId = u32;

/// The connection to the application that is open from the start.
pub(crate) const FIRST_UPSTREAM: UpstreamId = 0;

/// A backlog may stay in a buffer of this size, however little of it is in use.
const SMALL_BUFFER_BYTES: usize = 4096;

/// One of the connections that a machine relays between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Upstream(UpstreamId),
}

/// The backlog of each side. Machines add to them, and the driver carries them out.
pub(crate) struct Outputs {
    pub(crate) client: Output,
    /// The driver dials an upstream that appears here, and resets one that is gone.
    pub(crate) upstreams: SmallVec<[(UpstreamId, Output); 1]>,
    last_upstream: UpstreamId,
    /// Takes what is written to an upstream that is gone.
    discarded: Vec<u8>,
    is_closing: bool,
    /// What an orderly end is to report.
    pub(crate) error: Option<Box<Error>>,
}

/// What waits to be written to one side.
#[derive(Clone, Default)]
pub(crate) struct Output {
    bytes: Vec<u8>,
    written: usize,
    pub(crate) then: Then,
}

/// What follows a backlog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Then {
    #[default]
    More,
    /// A FIN. The side is still read.
    Finish,
    /// A clean close.
    Close,
}

/// What a machine calls.
impl Outputs {
    /// The buffer to append to. What is in it already must be left alone.
    pub(crate) fn to(&mut self, side: Side) -> &mut Vec<u8> {
        let output = match side {
            Side::Client => Some(&mut self.client),
            Side::Upstream(id) => find(&mut self.upstreams, id),
        };
        match output {
            Some(output) => output.buffer(),
            None => &mut self.discarded,
        }
    }

    /// How many bytes wait to be written to `side`.
    pub(crate) fn backlog(&self, side: Side) -> usize {
        self.get(side).map_or(0, |output| output.backlog().len())
    }

    /// Dials the application again. The new upstream can be written to at once.
    pub(crate) fn connect(&mut self) -> UpstreamId {
        self.last_upstream = self.last_upstream.wrapping_add(1);
        self.upstreams.push((self.last_upstream, Output::default()));
        self.last_upstream
    }

    /// Sends a FIN after the backlog.
    pub(crate) fn finish(&mut self, side: Side) {
        self.follow_with(side, Then::Finish);
    }

    /// Closes an upstream after its backlog. Nothing more is heard of it.
    pub(crate) fn close_upstream(&mut self, id: UpstreamId) {
        self.follow_with(Side::Upstream(id), Then::Close);
    }

    /// Resets an upstream at once. Nothing more is heard of it.
    pub(crate) fn reset_upstream(&mut self, id: UpstreamId) {
        self.upstreams.retain(|(known, _)| *known != id);
    }

    /// Ends the connection in good order, after every backlog. The machine is given nothing more.
    pub(crate) fn close(&mut self) {
        self.is_closing = true;
        self.client.then = Then::Close;
        for (_, output) in &mut self.upstreams {
            output.then = Then::Close;
        }
    }

    /// As [`Self::close`], and reports `error` as the cause.
    pub(crate) fn close_with(&mut self, error: Error) {
        self.error.get_or_insert(error.into());
        self.close();
    }

    fn follow_with(&mut self, side: Side, then: Then) {
        if let Some(output) = self.get_mut(side) {
            output.then = output.then.max(then);
        }
    }
}

/// What the driver calls.
impl Outputs {
    pub(crate) fn new() -> Self {
        Self {
            client: Output::default(),
            upstreams: smallvec![(FIRST_UPSTREAM, Output::default())],
            last_upstream: FIRST_UPSTREAM,
            discarded: Vec::new(),
            is_closing: false,
            error: None,
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub(crate) fn get(&self, side: Side) -> Option<&Output> {
        match side {
            Side::Client => Some(&self.client),
            Side::Upstream(id) => (self.upstreams.iter())
                .find(|(known, _)| *known == id)
                .map(|(_, output)| output),
        }
    }

    pub(crate) fn get_mut(&mut self, side: Side) -> Option<&mut Output> {
        match side {
            Side::Client => Some(&mut self.client),
            Side::Upstream(id) => find(&mut self.upstreams, id),
        }
    }

    /// Gives up the memory that the backlogs do not need, and returns how much they keep.
    pub(crate) fn shrink(&mut self) -> usize {
        self.discarded = Vec::new();
        let upstreams = self.upstreams.iter_mut().map(|(_, output)| output);
        self.client.shrink() + upstreams.map(Output::shrink).sum::<usize>()
    }
}

/// A copy has no error to report, which is a matter for the log alone.
impl Clone for Outputs {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            upstreams: self.upstreams.clone(),
            discarded: Vec::new(),
            error: None,
            ..*self
        }
    }
}

impl Output {
    pub(crate) fn backlog(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    /// Notes that `count` bytes of the backlog were written.
    pub(crate) fn advance(&mut self, count: usize) {
        self.written += count;
        if self.backlog().is_empty() {
            self.written = 0;
            pool::recycle_buffer(mem::take(&mut self.bytes));
        }
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = pool::buffer();
        }
        &mut self.bytes
    }

    fn shrink(&mut self) -> usize {
        let (needed, capacity) = (self.backlog().len(), self.bytes.capacity());
        if capacity > 0 && (needed == 0 || capacity > SMALL_BUFFER_BYTES.max(2 * needed)) {
            let backlog = self.backlog().to_vec();
            pool::recycle_buffer(mem::replace(&mut self.bytes, backlog));
            self.written = 0;
        }
        self.bytes.capacity()
    }
}

fn find(upstreams: &mut [(UpstreamId, Output)], id: UpstreamId) -> Option<&mut Output> {
    (upstreams.iter_mut())
        .find(|(known, _)| *known == id)
        .map(|(_, output)| output)
}

codec! { enum Side { Client, Upstream(id) } }

codec! {
    struct Outputs {
        client, upstreams, last_upstream, is_closing,
    } skip { discarded, error } check |it| {
        let ids = || it.upstreams.iter().map(|(id, _)| *id);
        ids().all(|id| ids().filter(|other| *other == id).count() == 1)
    }
}

codec! { struct Output { bytes, written, then } check |it| it.written <= it.bytes.len() }

codec! { enum Then { More, Finish, Close } }
