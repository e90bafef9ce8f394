//! `/config_dump`, in the shape that `istioctl ztunnel-config` reads.

use std::sync::Arc;

use anyhow::{Result, bail};
use culvert_control::{Receivers, Status};
use tokio::sync::watch;

use crate::proxy::Pods;
use crate::zds::Listing;

/// All that a dump shows.
#[expect(dead_code, reason = "the dump is being written")]
pub(crate) struct Sources {
    pub(crate) status: Status,
    /// The one workload of a proxy that is not a node's. Its uid is empty.
    pub(crate) single: Option<Receivers>,
    /// A node's pods.
    pub(crate) listing: watch::Receiver<Listing>,
    pub(crate) pods: Arc<Pods>,
}

impl Sources {
    pub(crate) async fn render(&self) -> Result<String> {
        let open = self.pods.connections().await;
        bail!("not available yet; {} pods have workers", open.len())
    }
}
