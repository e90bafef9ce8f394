//! What an operator may tune.

use std::sync::Arc;
use std::time::Duration;

use culvert_net::RelayLimits;
use culvert_proto::h2;
use culvert_proto::tls::RecordLayer;

/// The terms on which a tunnel runs. Sizes are clamped to what HTTP/2 allows.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which code protects TLS records after the handshake.
    pub record_layer: RecordLayer,
    /// Records sent under one key before it is updated. AES-GCM is safe to 2^24 of them
    /// (RFC 8446, section 5.5); values past half of that are lowered.
    pub records_per_key: u64,
    /// The largest window that a stream can earn by being read quickly. Windows start at 256 KiB,
    /// or less if memory is short, and pass 4 MiB only on a long path. They bound what a stalled
    /// stream holds.
    pub stream_window: u32,
    /// The most bytes in flight on a tunnel, whose window follows what its link needs. Credit
    /// returns on arrival, so a stalled stream takes none.
    pub connection_window: u32,
    /// The largest DATA frame accepted. Frames are relayed as they arrive, and never held whole.
    pub max_frame_size: u32,
    /// Streams that a client may have open on one inbound tunnel. ztunnel assumes at least 100.
    pub max_inbound_streams: u32,
    /// Streams that we open on one outbound tunnel. Envoy waypoints accept 100.
    pub max_outbound_streams: u32,
    /// The deadline for the TLS handshake, and again for the HTTP/2 preface.
    pub handshake_timeout: Duration,
    /// The deadline for the answer to a CONNECT. It covers the peer's dial, which may take 10 s.
    pub response_timeout: Duration,
    /// The pause between an acknowledged ping and the next.
    pub ping_interval: Duration,
    /// How long a peer may stall where no stream is at stake: in silence after a ping, in answering
    /// the ping that follows a GOAWAY, or inside a header block.
    pub ping_timeout: Duration,
    /// How long a peer may be silent, or read nothing, before the streams that are open are reset.
    pub peer_timeout: Duration,
    /// How long an outbound tunnel with no streams is kept.
    pub idle_timeout: Duration,
    /// Whether payload goes straight from socket to socket if both ends are on one thread.
    pub shortcut: bool,
    /// The limits that its streams share with other connections.
    pub limits: Arc<RelayLimits>,
}

impl Settings {
    pub(crate) fn h2(&self) -> h2::Config {
        h2::Config {
            stream_window: self.stream_window,
            connection_window: self.connection_window,
            max_frame_size: self.max_frame_size,
            max_inbound_streams: self.max_inbound_streams,
            max_outbound_streams: self.max_outbound_streams,
            preface_timeout: self.handshake_timeout,
            ping_interval: self.ping_interval,
            ping_timeout: self.ping_timeout,
            peer_timeout: self.peer_timeout,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        let h2 = h2::Config::default();
        Self {
            record_layer: RecordLayer::default(),
            records_per_key: 1 << 22,
            // Five times the bandwidth-delay product of 1 Gbit/s and 50 ms.
            stream_window: 32 << 20,
            connection_window: 64 << 20,
            max_frame_size: h2.max_frame_size,
            max_inbound_streams: h2.max_inbound_streams,
            max_outbound_streams: h2.max_outbound_streams,
            handshake_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(15),
            ping_interval: h2.ping_interval,
            ping_timeout: h2.ping_timeout,
            peer_timeout: h2.peer_timeout,
            idle_timeout: Duration::from_secs(5 * 60),
            shortcut: false,
            limits: Arc::default(),
        }
    }
}
