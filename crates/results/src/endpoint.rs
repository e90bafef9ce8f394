//! The figures of each endpoint, in a mix of requests or in a merge of runs that called several.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stream::Streams;
use crate::times::Timings;

/// Each adds a few histograms of some kilobytes to the file.
pub const MAX_ENDPOINTS: usize = 1_000;

/// The calls that share a name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Endpoint {
    /// As the user gave it, or such as `GET /cart/{id}`.
    pub name: String,
    /// In a mix: the method and URL of its first target, if the name is another.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub request: String,
    /// In a mix: the share of the calls, from 0 to 1, that its weights ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    /// Calls made, failed ones included.
    pub calls: u64,
    /// Calls that failed.
    pub errors: u64,
    /// Those by cause.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub error_causes: BTreeMap<String, u64>,
    /// Latency from the schedule, service time, and the other times that its protocol has.
    pub times: Timings,
    /// If its calls are streams.
    #[serde(rename = "Streaming", skip_serializing_if = "Option::is_none")]
    pub streams: Option<Streams>,
}
