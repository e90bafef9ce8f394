//! The bounds and deadlines of an inspected connection. `docs/limits.md` lists them for users.

use std::time::Duration;

/// The largest request head, and the largest set of trailers.
pub(crate) const HEAD_BYTES: usize = culvert_proto::h1::MAX_HEAD_BYTES;

/// From the first byte of a request head to its last.
pub(crate) const HEAD_TIME: Duration = Duration::from_secs(30);

/// How long an HTTP/1 request waits for a call if its client has sent a FIN. That is how clients give
/// up, but a few send one behind every request and still read the response.
pub(crate) const HALF_CLOSED_WAIT_TIME: Duration = Duration::from_secs(3);

/// How long a client that may also speak opaque TCP can leave its first word unfinished.
pub(crate) const SNIFF_TIME: Duration = Duration::from_secs(1);

/// How long a closing connection is still read. Closing with unread data sends a reset, which can
/// overtake the last response.
pub(crate) const LINGER_TIME: Duration = Duration::from_secs(2);

/// What may stand between two chunks of an HTTP/1 body, extensions included.
pub(crate) const CHUNK_LINE_BYTES: usize = 16 * 1024;

/// No further HTTP/1 request is read while this much waits for the client.
pub(crate) const REPLY_BACKLOG_BYTES: usize = 16 * 1024;

/// How long an HTTP/2 client may leave its whole connection unread, and how long either side has
/// to read what is left once the connection is over.
pub(crate) const WRITE_STALL_TIME: Duration = Duration::from_secs(300);
