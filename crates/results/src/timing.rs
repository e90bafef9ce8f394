//! The times that a run can measure, and their names in results, rules and reports.

/// One of the two views of a call's latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// From the moment that the call was due. It includes any wait behind a slow call.
    Schedule,
    /// From the moment that the call was sent: what Fortio reports.
    Service,
}

/// A time of which a run keeps a distribution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// The whole call.
    Call(Figure),
    /// From when an HTTP call was due to the first byte of its reply.
    FirstByte,
    /// From when a stream was due to its first event with content.
    FirstEvent,
    /// From one event with content to the next.
    Gap,
    /// A stream's time from its first token to its last, for each token after the first.
    PerToken,
    /// From the start of a WebSocket's connection to the end of its upgrade.
    Handshake,
}

impl Timing {
    /// In the order of [`Self::index`].
    pub const ALL: [Self; 7] = [
        Self::Call(Figure::Schedule),
        Self::Call(Figure::Service),
        Self::FirstByte,
        Self::FirstEvent,
        Self::Gap,
        Self::PerToken,
        Self::Handshake,
    ];

    /// Its position in [`Self::ALL`].
    #[inline]
    pub const fn index(self) -> usize {
        match self {
            Self::Call(Figure::Schedule) => 0,
            Self::Call(Figure::Service) => 1,
            Self::FirstByte => 2,
            Self::FirstEvent => 3,
            Self::Gap => 4,
            Self::PerToken => 5,
            Self::Handshake => 6,
        }
    }

    /// Its key in a result, and its prefix in a rule.
    pub fn key(self) -> &'static str {
        [
            "schedule",
            "service",
            "ttfb",
            "ttft",
            "itl",
            "tpot",
            "handshake",
        ][self.index()]
    }

    /// Its name within a sentence.
    pub fn name(self) -> &'static str {
        [
            "from schedule",
            "service time",
            "first byte",
            "first event",
            "gap between events",
            "time per token",
            "handshake",
        ][self.index()]
    }

    /// Whether it counts from when the call was due, so that calls which were never sent flatter it.
    pub fn is_from_schedule(self) -> bool {
        matches!(
            self,
            Self::Call(Figure::Schedule) | Self::FirstByte | Self::FirstEvent
        )
    }
}
