//! The messages between the collector and the threads of a run.

use super::schedule::Schedule;
use crate::client::{Failure, Marks, Reply};
use crate::clock::Nanos;

#[derive(Clone, Copy)]
pub(super) enum ThreadCommand {
    /// Make a call on one connection, or on each.
    WarmUp(Option<usize>),
    /// Run a schedule from an instant.
    Run(Schedule, Nanos),
}

/// What a thread tells the collector. Every command gets one answer.
pub(super) enum Event {
    /// A batch is ready. This is no answer.
    Samples,
    WarmedUp(Vec<(Result<Reply, Failure>, Marks)>),
    Ran(ThreadUsage),
}

/// What a schedule took of one thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct ThreadUsage {
    pub(super) ended: Nanos,
    pub(super) cpu: Nanos,
    /// Time spent ready to run, but without a processor.
    pub(super) starved: Nanos,
}
