//! What the proxy knows of a connection, and does with its requests, beyond policy.

use std::time::Duration;

use culvert_proto::stats::RequestStats;

/// Counts one connection's requests, and names its two ends.
pub trait RequestReporter {
    /// Counts a request that has ended.
    fn count(&self, stats: &RequestStats, duration: Duration);

    /// Whether [`Self::count`] does anything.
    fn counts_requests(&self) -> bool;

    /// Whether each request gets a line in the access log.
    fn logs_requests(&self) -> bool;

    /// The names for the access log.
    fn names(&self) -> Names<'_>;
}

/// What the mesh calls the two ends of a connection, as far as it knows them.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    /// The caller's pod.
    pub source_workload: Option<&'a str>,
    /// Its namespace.
    pub source_namespace: Option<&'a str>,
    /// The local pod.
    pub destination_workload: Option<&'a str>,
    /// Its namespace.
    pub destination_namespace: Option<&'a str>,
    /// The hostname of the service that was called.
    pub service: Option<&'a str>,
}

/// For a connection whose requests are neither counted nor logged.
impl RequestReporter for () {
    fn count(&self, _: &RequestStats, _: Duration) {}

    fn counts_requests(&self) -> bool {
        false
    }

    fn logs_requests(&self) -> bool {
        false
    }

    fn names(&self) -> Names<'_> {
        Names::default()
    }
}
