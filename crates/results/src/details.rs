//! The keys of a result that depend on its protocol, in Fortio's order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::buckets::HistogramData;
use crate::null::null_as_default;

/// Calls by outcome: `200` or `-1` for HTTP, `SERVING` or `ERROR` for gRPC, `OK` or an error's
/// text for TCP and UDP.
pub type RetCodes = BTreeMap<String, u64>;

/// The part of a result that its `RunType` selects.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Details {
    /// HTTP of any version.
    Http(Box<HttpDetails>),
    /// gRPC.
    Grpc(GrpcDetails),
    /// TCP or UDP.
    Socket(SocketDetails),
}

impl Default for Details {
    fn default() -> Self {
        Self::Http(Box::default())
    }
}

/// An HTTP run. Fields without a comment repeat the flag that they are named after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[allow(missing_docs)]
pub struct HttpDetails {
    #[serde(deserialize_with = "null_as_default")]
    pub ret_codes: RetCodes,
    /// Connections by `ip:port`.
    #[serde(rename = "IPCountMap", deserialize_with = "null_as_default")]
    pub ip_count_map: BTreeMap<String, u64>,
    pub insecure: bool,
    #[serde(rename = "MTLS")]
    pub mtls: bool,
    #[serde(rename = "CACert")]
    pub ca_cert: String,
    pub cert: String,
    pub key: String,
    pub unix_domain_socket: String,
    #[serde(rename = "URL")]
    pub url: String,
    /// Always 1.
    pub num_connections: u64,
    pub compression: bool,
    /// `-stdclient`. When set, `sizes` counts bodies only.
    pub disable_fast_client: bool,
    #[serde(rename = "HTTP10")]
    pub http10: bool,
    pub h2: bool,
    pub disable_keep_alive: bool,
    pub allow_half_close: bool,
    pub follow_redirects: bool,
    pub resolve: String,
    /// Nanoseconds.
    #[serde(rename = "HTTPReqTimeOut")]
    pub timeout: i64,
    pub user_credentials: String,
    pub content_type: String,
    /// Base64.
    #[serde(deserialize_with = "null_as_default")]
    pub payload: String,
    pub method_override: String,
    pub log_errors: bool,
    pub sequential_warmup: bool,
    pub conn_reuse_range: [i64; 2],
    pub no_resolve_each_conn: bool,
    /// Nanoseconds.
    pub offset: i64,
    /// Seconds.
    pub resolution: f64,
    /// Bytes of each reply.
    #[serde(deserialize_with = "null_as_default")]
    pub sizes: HistogramData,
    /// Bytes of each reply's head.
    #[serde(deserialize_with = "null_as_default")]
    pub header_sizes: HistogramData,
    /// Connections opened by each worker.
    #[serde(deserialize_with = "null_as_default")]
    pub sockets: Vec<u64>,
    /// Connections opened by all.
    pub socket_count: u64,
    /// Seconds to open each connection, the warm-up's included.
    #[serde(deserialize_with = "null_as_default")]
    pub connection_stats: HistogramData,
    pub abort_on: i64,
}

/// A gRPC run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct GrpcDetails {
    /// Calls by outcome.
    #[serde(deserialize_with = "null_as_default")]
    pub ret_codes: RetCodes,
    /// The target as given.
    pub destination: String,
    /// Workers on each connection.
    pub streams: u64,
    /// Whether the method was Fortio's ping.
    pub ping: bool,
    /// The metadata sent with each call.
    #[serde(deserialize_with = "null_as_default")]
    pub metadata: BTreeMap<String, Vec<String>>,
}

/// A TCP or UDP run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SocketDetails {
    /// The target as given.
    pub destination: String,
    /// Always null.
    pub payload: Option<String>,
    /// Present for TCP only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unix_domain_socket: Option<String>,
    /// Always 0.
    pub req_timeout: i64,
    /// Calls by outcome.
    #[serde(deserialize_with = "null_as_default")]
    pub ret_codes: RetCodes,
    /// Sockets opened.
    pub socket_count: u64,
    /// Bytes sent, the warm-up's included.
    pub bytes_sent: u64,
    /// Bytes received, the warm-up's included.
    pub bytes_received: u64,
}
