//! The kinds of limit that traffic can meet, and how often it has.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::MemoryBudget;

/// How long a reader may stand still once memory is full. TCP shows a reader's progress only in
/// steps of 64 KiB or more, which at 32 KiB/s are up to four seconds apart.
const STALL_WHEN_FULL: Duration = Duration::from_secs(5);

/// The limits on a relayed connection, whether it is plain TCP or a stream of a tunnel.
#[derive(Clone, Debug)]
pub struct RelayLimits {
    /// How long a connection that one side has closed may stay silent before it is reset.
    pub half_closed_timeout: Duration,
    /// How long a reader may take nothing, while memory is tight, before its connection is reset.
    pub stall_timeout: Duration,
    /// The ceiling on buffered bytes, or the share of it that the connection counts against.
    pub memory: Arc<MemoryBudget>,
    /// Where limits that are met are counted.
    pub hits: Arc<LimitHits>,
}

impl RelayLimits {
    /// How long a connection that holds memory may stand still now. `None` means for ever.
    pub fn patience(&self) -> Option<Duration> {
        self.memory.is_tight().then(|| match () {
            () if self.memory.is_exceeded() => Duration::ZERO,
            () if self.memory.is_full() => self.stall_timeout.min(STALL_WHEN_FULL),
            () => self.stall_timeout,
        })
    }

    /// The same limits, with a [share](MemoryBudget::share) of the memory.
    pub fn share(&self) -> Arc<Self> {
        Arc::new(Self {
            memory: self.memory.share(),
            ..self.clone()
        })
    }
}

impl Default for RelayLimits {
    fn default() -> Self {
        Self {
            half_closed_timeout: Duration::from_secs(60 * 60),
            stall_timeout: Duration::from_secs(60),
            memory: MemoryBudget::new(1 << 30),
            hits: Arc::default(),
        }
    }
}

/// A kind of limit. Tunnels enforce some, and the proxy around them the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Open TCP connections.
    Connections,
    /// Open tunnels.
    Tunnels,
    /// Inbound handshakes under way.
    Handshakes,
    /// The system's own limits, on accepting a connection.
    Descriptors,
    /// Connections that wait for the control plane.
    Waiting,
    /// The [`MemoryBudget`].
    BufferedBytes,
    /// Open streams on one HTTP/2 connection.
    Streams,
    /// The size of a header block or a request head.
    HeaderSize,
    /// The size of a frame.
    FrameSize,
    /// Frames that do no useful work.
    FrameRate,
    /// The time that a peer has to go on.
    Deadline,
}

impl Limit {
    /// Every kind.
    pub const ALL: [Self; 11] = [
        Self::Connections,
        Self::Tunnels,
        Self::Handshakes,
        Self::Descriptors,
        Self::Waiting,
        Self::BufferedBytes,
        Self::Streams,
        Self::HeaderSize,
        Self::FrameSize,
        Self::FrameRate,
        Self::Deadline,
    ];

    /// The name in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Tunnels => "tunnels",
            Self::Handshakes => "handshakes",
            Self::Descriptors => "descriptors",
            Self::Waiting => "waiting",
            Self::BufferedBytes => "buffered_bytes",
            Self::Streams => "streams",
            Self::HeaderSize => "header_size",
            Self::FrameSize => "frame_size",
            Self::FrameRate => "frame_rate",
            Self::Deadline => "deadline",
        }
    }
}

/// How often each kind of limit has refused or cut something.
#[derive(Debug, Default)]
pub struct LimitHits([AtomicU64; Limit::ALL.len()]);

impl LimitHits {
    /// Counts one.
    pub fn record(&self, limit: Limit) {
        self.0[limit as usize].fetch_add(1, Relaxed);
    }

    /// The count so far.
    pub fn count(&self, limit: Limit) -> u64 {
        self.0[limit as usize].load(Relaxed)
    }
}
