//! Fortio's ping service, `fgrpc.PingServer`.

pub(crate) const PATH: &str = "/fgrpc.PingServer/Ping";

/// Both the request and the reply.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PingMessage {
    #[prost(int64, tag = "1")]
    pub(crate) seq: i64,
    /// Unix nanoseconds: when the request was sent, or in a reply, when it arrived.
    #[prost(int64, tag = "2")]
    pub(crate) ts: i64,
    #[prost(string, tag = "3")]
    pub(crate) payload: String,
    /// How long the server waits before it replies.
    #[prost(int64, tag = "4")]
    pub(crate) delay_nanos: i64,
}
