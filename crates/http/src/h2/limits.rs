//! The bounds and deadlines that only HTTP/2 has. `docs/limits.md` lists them for users.

use std::time::Duration;

use culvert_proto::h1::MAX_RESPONSE_HEAD_BYTES as RESPONSE_HEAD_BYTES;
use culvert_proto::h2::ListLimits;

use crate::limits::HEAD_BYTES;

/// What RFC 9113 advises servers to allow, and so what we assume until the application says.
pub(super) const ASSUMED_STREAMS: u32 = 100;

/// The most of the application's limit that a client is offered.
pub(super) const MAX_STREAMS: u32 = 4096;

/// The streams that a client may have however low the limit is, since it may not have heard it yet.
pub(super) const MIN_STREAMS: u32 = 256;

/// How long a stream past the application's limit waits for another to end.
pub(super) const QUEUE_TIME: Duration = Duration::from_secs(1);

/// What a stream may have sent that the other side has not taken yet.
pub(super) const STREAM_WINDOW: u32 = 128 * 1024;

/// This credit is returned as data arrives, so that stalled streams never hold up another.
pub(super) const CONNECTION_WINDOW: u32 = 32 << 20;

/// The backlog at which a side is given no more data.
pub(super) const DATA_BACKLOG: usize = 128 * 1024;

/// The backlog at which we stop reading. Only frames that flow control does not cover can reach it.
pub(super) const MAX_BACKLOG: usize = 1 << 20;

/// A header block as the client sends it, and as the application does.
pub(super) const REQUEST_BLOCK_BYTES: usize = 4 * HEAD_BYTES;
pub(super) const RESPONSE_BLOCK_BYTES: usize = 2 * RESPONSE_HEAD_BYTES;

pub(super) const REQUEST_LIST: ListLimits = ListLimits {
    message: HEAD_BYTES,
    connection: 3 * REQUEST_BLOCK_BYTES,
};

pub(super) const RESPONSE_LIST: ListLimits = ListLimits {
    message: RESPONSE_HEAD_BYTES,
    connection: 3 * RESPONSE_BLOCK_BYTES,
};

pub(super) const RESPONSE_TRAILER_LIST: ListLimits = ListLimits {
    message: HEAD_BYTES,
    ..RESPONSE_LIST
};

/// A stream that is cancelled unanswered and younger than this counts as a rapid reset. Older ones
/// are free, since the limit on streams already bounds their rate.
pub(super) const RAPID_RESET_TIME: Duration = Duration::from_millis(10);

/// A side that has been silent for this long must show that it lives before a ping is answered in
/// its name. gRPC's pings that measure bandwidth follow data at once, and so stay local.
pub(super) const SILENCE_TIME: Duration = Duration::from_millis(250);

/// The pings that wait for that. One more has the oldest answered.
pub(super) const WAITING_PINGS: usize = 16;

/// How long after the first GOAWAY the last one is sent, if the client does not answer our ping.
pub(super) const GO_AWAY_TIME: Duration = Duration::from_secs(10);
