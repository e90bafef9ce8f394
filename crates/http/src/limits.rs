//! The bounds and deadlines of an inspected connection. `docs/limits.md` lists them for users.

use std::time::Duration;

/// The largest request or response head, and the largest set of trailers.
pub(crate) const HEAD_BYTES: usize = culvert_proto::h1::MAX_HEAD_BYTES;

/// From the first byte of a request head to its last.
pub(crate) const HEAD_TIME: Duration = Duration::from_secs(30);

/// How long a client that may also speak opaque TCP can leave its first word unfinished.
pub(crate) const SNIFF_TIME: Duration = Duration::from_secs(1);

/// How long a closing connection is still read. Closing with unread data sends a reset, which can
/// overtake the last response.
pub(crate) const LINGER_TIME: Duration = Duration::from_secs(2);

/// What hyper may buffer for one direction of one HTTP/1 connection.
pub(crate) const HTTP1_BUFFER_BYTES: usize = 128 * 1024;

/// What the pipe from a tunnel holds in each direction.
pub(crate) const PIPE_BYTES: usize = 64 * 1024;

/// Concurrent streams on one HTTP/2 connection.
pub(crate) const STREAMS: u32 = 256;

/// What one HTTP/2 stream may have sent that the other side has not taken yet.
pub(crate) const STREAM_WINDOW: u32 = 128 * 1024;

/// Room for every stream's window, so that stalled streams never hold up another.
pub(crate) const CONNECTION_WINDOW: u32 = STREAMS * STREAM_WINDOW;

/// What one HTTP/2 stream may have queued for writing.
pub(crate) const STREAM_SEND_BYTES: usize = 64 * 1024;

/// How long an HTTP/2 client may leave its whole connection unread, and how long either side has
/// to read what is left once the connection is over.
pub(crate) const WRITE_STALL_TIME: Duration = Duration::from_secs(300);
