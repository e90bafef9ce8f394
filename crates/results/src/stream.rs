//! What is counted about streams, beside their times.

use serde::{Deserialize, Serialize};

/// The streams of a run, a step or an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Streams {
    /// Events with content, or gRPC messages, that arrived.
    pub events: u64,
    /// The tokens of the replies that succeeded.
    pub output_tokens: u64,
    /// The tokens of their prompts, as the server gave them.
    pub input_tokens: u64,
    /// Replies that did not say how many tokens they had, so that each event counted as one.
    pub without_usage: u64,
    /// Calls that succeeded within the bounds of `-goodput`.
    pub good_calls: u64,
    /// Streams that were still open after the run's end, and were closed by the generator.
    pub cut: u64,
    /// The time that the rates are over, in nanoseconds. It leaves out the wait for the last
    /// streams of an open loop whose target kept up.
    pub duration: u64,
    /// `events` over the time.
    pub events_per_second: f64,
    /// `output_tokens` over the time.
    pub tokens_per_second: f64,
    /// `good_calls` over the time.
    pub goodput: f64,
}

impl Streams {
    /// Adds the counts of `other`.
    pub fn add(&mut self, other: &Self) {
        for (ours, theirs) in [
            (&mut self.events, other.events),
            (&mut self.output_tokens, other.output_tokens),
            (&mut self.input_tokens, other.input_tokens),
            (&mut self.without_usage, other.without_usage),
            (&mut self.good_calls, other.good_calls),
            (&mut self.cut, other.cut),
        ] {
            *ours = ours.saturating_add(theirs);
        }
    }

    /// The same counts, with their rates over `nanos`.
    pub fn over(self, nanos: u64) -> Self {
        let rate = |count: u64| count as f64 * 1e9 / nanos.max(1) as f64;
        Self {
            duration: nanos,
            events_per_second: rate(self.events),
            tokens_per_second: rate(self.output_tokens),
            goodput: rate(self.good_calls),
            ..self
        }
    }

    /// Whether over 1% of the `calls` were cut, so that the time of a whole call is not known.
    pub fn hides_latency(&self, calls: u64) -> bool {
        self.cut > calls / 100
    }

    /// A sentence for each thing that a reader of the figures must know.
    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let cut = (self.cut > 0).then(|| {
            format!(
                "{} streams were still open after the run and were closed, so their whole time is not known.",
                self.cut
            )
        });
        let counted = (self.without_usage > 0).then(|| {
            format!(
                "{} replies gave no usage, so each of their events counts as one token.",
                self.without_usage
            )
        });
        cut.into_iter().chain(counted)
    }

    pub(crate) fn merge<'a>(parts: impl Iterator<Item = &'a Self>, nanos: u64) -> Option<Self> {
        let sum = parts.copied().reduce(|mut sum, part| {
            sum.add(&part);
            sum
        });
        sum.map(|sum| sum.over(nanos))
    }
}

/// One of the rates of [`Streams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamRate {
    /// Events a second.
    Events,
    /// Output tokens a second.
    Tokens,
    /// Good calls a second.
    Goodput,
}

impl StreamRate {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Events, Self::Tokens, Self::Goodput];

    /// Its name in a rule.
    pub fn key(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Tokens => "tokens",
            Self::Goodput => "goodput",
        }
    }

    /// The one that a rule calls `key`.
    pub fn named(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|rate| rate.key() == key)
    }

    /// Its value. Streams that carry no tokens have no rate of them.
    pub fn of(self, streams: &Streams) -> Option<f64> {
        match self {
            Self::Events => Some(streams.events_per_second),
            Self::Tokens => (streams.output_tokens > 0).then_some(streams.tokens_per_second),
            Self::Goodput => Some(streams.goodput),
        }
    }
}
