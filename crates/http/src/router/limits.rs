//! The bounds and deadlines that only a waypoint has. `docs/waypoint.md` lists them for users.

use std::time::Duration;

/// How much of a request's body is kept, so that it can be sent again.
pub(super) const REPLAY_BYTES: usize = 64 * 1024;
/// The same under a rule that retries or mirrors. This is Envoy's buffer.
pub(super) const ROUTE_REPLAY_BYTES: usize = 1 << 20;

/// How much of it is read while its request waits. Past this, all that could follow is counted as held.
pub(super) const READ_AHEAD_BYTES: usize = REPLAY_BYTES / 2;

/// The tries after the first for a request that no application has seen, as in Istio.
pub(super) const RETRIES: u32 = 2;
/// The least wait before a request goes to an endpoint that has just failed it, as in Envoy.
pub(super) const BACKOFF: Duration = Duration::from_millis(25);

/// The mirrored requests that one worker has open to one service, and how long each may take.
pub(super) const MIRRORS: usize = 256;
pub(super) const MIRROR_TIME: Duration = Duration::from_secs(30);

/// The unused HTTP/1 connections that one worker keeps to one endpoint.
pub(super) const IDLE_CONNECTIONS: usize = 1024;

/// How long a draining waypoint waits for one more request on an idle HTTP/1 connection. A response
/// can say that it is the last, whereas a close may cross a request.
pub(super) const DRAIN_IDLE_TIME: Duration = Duration::from_secs(5);

/// What is taken from one side before it must have been written to the other.
pub(super) const BATCH_BYTES: usize = 32 * 1024;

/// The streams that a caller may have on one HTTP/2 connection.
pub(super) const STREAMS: u32 = 4096;
/// What we assume of an endpoint until it says, which is what RFC 9113 advises it to allow.
pub(super) const ASSUMED_STREAMS: usize = 100;
/// What a stream may have sent that the other side has not taken yet.
pub(super) const STREAM_WINDOW: u32 = 128 * 1024;
/// So large that stalled streams never hold up another. Their memory is counted stream by stream.
pub(super) const CONNECTION_WINDOW: u32 = 1 << 30;
/// What a connection's small DATA frames may take beyond their payload.
pub(super) const FRAME_OVERHEAD_BYTES: usize = 16 << 20;

/// What an open request holds besides its heads and its body.
pub(super) const REQUEST_BYTES: usize = 4096;
/// What a body may hold in all while one side waits for the other.
pub(super) const BLOCKED_BYTES: usize = STREAM_WINDOW as usize + 2 * BATCH_BYTES;
