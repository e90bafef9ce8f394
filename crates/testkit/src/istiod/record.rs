//! What a test can read back.

use culvert_istio_api::discovery::DeltaRequest;
use http::HeaderMap;

use super::ca::Signing;

/// What the server has been sent, oldest first.
#[derive(Debug, Clone, Default)]
pub struct Record {
    /// The headers of every call, refused ones included.
    pub calls: Vec<HeaderMap>,
    /// The requests that subscribed to a type.
    pub subscriptions: Vec<DeltaRequest>,
    /// The reason in each NACK.
    pub nacks: Vec<String>,
    /// Certificate requests.
    pub signings: Vec<Signing>,
}
