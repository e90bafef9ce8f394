//! `istio.workload.zds`: the CNI agent's socket, with one bare message in each packet.

/// The only version that a [`Hello`] can name.
pub const VERSION: i32 = 1;

/// `ZdsHello`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Hello {
    #[prost(int32, tag = "1")]
    pub version: i32,
}

/// `WorkloadRequest`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Request {
    #[prost(oneof = "Payload", tags = "1, 2, 3, 5")]
    pub payload: Option<Payload>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Payload {
    #[prost(message, tag = "1")]
    Add(Add),
    #[prost(message, tag = "2")]
    Del(Del),
    #[prost(message, tag = "3")]
    SnapshotSent(()),
    #[prost(message, tag = "5")]
    Keep(Keep),
}

/// Comes with the descriptor of the pod's network namespace.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Add {
    #[prost(string, tag = "1")]
    pub uid: String,
    #[prost(message, optional, tag = "2")]
    pub workload_info: Option<WorkloadInfo>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct WorkloadInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(string, tag = "3")]
    pub service_account: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Del {
    #[prost(string, tag = "2")]
    pub uid: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Keep {
    #[prost(string, tag = "1")]
    pub uid: String,
}

/// `WorkloadResponse`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub ack: Option<Ack>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Ack {
    /// Empty on success.
    #[prost(string, tag = "1")]
    pub error: String,
}
