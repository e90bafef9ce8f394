//! The terms on which a connection runs.

use std::time::Duration;

/// The terms on which a connection runs. Sizes are clamped to what HTTP/2 allows.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The largest window that a stream can earn by being read quickly.
    pub stream_window: u32,
    /// The connection's receive window.
    pub connection_window: u32,
    /// The largest DATA frame accepted.
    pub max_frame_size: u32,
    /// The streams that a server lets its client have open.
    pub max_inbound_streams: u32,
    /// The streams that a client opens, if the server allows as many.
    pub max_outbound_streams: u32,
    /// The deadline for the peer's preface.
    pub preface_timeout: Duration,
    /// The pause between an acknowledged ping and the next.
    pub ping_interval: Duration,
    /// How long a peer may stall where no stream is at stake: in silence after a ping, in answering
    /// the ping that follows a GOAWAY, or inside a header block.
    pub ping_timeout: Duration,
    /// How long a peer may be silent after a ping while streams are open.
    pub peer_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            stream_window: 4 << 20,
            connection_window: 16 << 20,
            max_frame_size: 1 << 20,
            max_inbound_streams: 200,
            max_outbound_streams: 100,
            preface_timeout: Duration::from_secs(10),
            ping_interval: Duration::from_secs(10),
            ping_timeout: Duration::from_secs(20),
            // An outage of five minutes, TCP's back-off of up to two more, and a margin.
            peer_timeout: Duration::from_secs(10 * 60),
        }
    }
}
