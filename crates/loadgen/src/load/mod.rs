//! Load runs: a checked [`Plan`] goes in, and a result comes out.
//!
//! Workers are tasks, spread over threads that each have their own runtime and clock. They record
//! every call as a sample. The thread that called [`run`] collects the samples and does all the
//! rest: histograms, the timeline, the access log, the progress bar and the live figures.

mod access_log;
mod backlog;
mod checkpoint;
mod command;
mod counters;
mod goodput;
mod live;
mod measurement;
mod messages;
mod metrics;
mod open_loop;
mod output;
mod plan;
mod progress;
mod recorder;
mod recording;
mod result;
mod rule;
mod schedule;
mod search;
mod session;
mod stop;
mod tally;
mod text;
mod thread;
mod threads;
mod threshold;
mod verdict;
mod watch;
mod worker;

use culvert_results::RunResult;

pub(crate) use self::command::command;
pub(crate) use self::goodput::Bound;
pub(crate) use self::live::{Live, Status};
pub(crate) use self::output::Outputs;
pub(crate) use self::plan::Plan;
pub(crate) use self::rule::Rules;
pub(crate) use self::schedule::Arrivals;
pub(crate) use self::stop::Stop;

/// Runs `plan` to its end or until `stop`, and prints only log lines. It blocks.
pub(crate) fn run(
    plan: &Plan,
    stop: &Stop,
    outputs: &Outputs,
    live: Option<&Live>,
) -> anyhow::Result<RunResult> {
    Ok(session::run(plan, stop, outputs, live, None, false)?.result)
}
