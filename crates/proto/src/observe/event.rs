//! What a parser is given, and what it gives back.

use std::time::Instant;

use culvert_codec::codec;

use crate::h1::Malformed;
use crate::h2::Violation;
use crate::head::Head;
use crate::sniff::Protocol;
use crate::stats::RequestStats;

/// How much a [`Parser`](super::Parser) finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Only the heads of requests. Responses are read only in HTTP/1, where one can be an upgrade.
    Requests,
    /// Also how each request ends.
    Outcomes,
    /// The same, with each head kept until then.
    OutcomesWithHeads,
}

/// What a [`Parser`](super::Parser) has found.
#[derive(Debug)]
pub enum Event<'a> {
    /// The head of a request, which the receiver may edit.
    Request(&'a mut Head),
    /// A request that is over, and its head if that was kept.
    Complete(&'a RequestStats, Option<&'a Head>),
}

/// Why the rest of a connection cannot be followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It does not start as HTTP.
    NotHttp(Protocol),
    /// A message breaks the protocol, or could be read in two ways.
    Malformed,
    /// A head is past its limit.
    HeadTooLarge,
    /// Its open requests take more than [`MAX_OPEN_BYTES`](super::MAX_OPEN_BYTES) to remember.
    TooManyRequests,
}

/// What a parser borrows for one call.
pub struct Turn<'a> {
    /// When the bytes passed.
    pub now: Instant,
    /// Memory to parse into, so that no connection needs its own.
    pub head: &'a mut Head,
    /// Receives what is found.
    pub on_event: &'a mut dyn FnMut(Event<'_>),
}

impl From<Malformed> for Stop {
    fn from(malformed: Malformed) -> Self {
        match malformed {
            Malformed::HeadTooLarge => Self::HeadTooLarge,
            _ => Self::Malformed,
        }
    }
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        match violation {
            Violation::HeadersTooLarge => Self::HeadTooLarge,
            _ => Self::Malformed,
        }
    }
}

codec! { enum Detail { Requests, Outcomes, OutcomesWithHeads } }
