//! Sends a copy of a request to another service, and drops the response.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use culvert_net::{MemoryBudget, RelayLimits};
use culvert_proto::head::Head;
use http::Version;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::debug;

use super::cluster::Cluster;
use super::failure::Failure;
use super::frame::{Frame, Stream};
use super::limits;
use super::upstream::Host;

/// A copy that waits for the body of its request.
pub(super) struct Mirror<H> {
    pub(super) cluster: Rc<Cluster<H>>,
    pub(super) head: Head,
    pub(super) version: Version,
}

/// Counts a copy against its service, and against the memory of the caller that caused it.
struct Open<H>(Rc<Cluster<H>>, Arc<MemoryBudget>, usize);

impl<H: Host> Mirror<H> {
    /// Sends it in a task of its own, or drops it if too many are open or memory is short.
    pub(super) fn start(self, body: &[Frame], RelayLimits { memory, .. }: &RelayLimits) {
        if self.cluster.mirrors.get() >= limits::MIRRORS || memory.is_tight() {
            return debug!(target: "http", "dropped a mirrored request");
        }
        let bytes = limits::REQUEST_BYTES + body.iter().map(Frame::len).sum::<usize>();
        self.cluster.mirrors.update(|open| open + 1);
        memory.hold(bytes);
        let (open, body) = (
            Open(self.cluster.clone(), memory.clone(), bytes),
            body.to_vec(),
        );
        spawn_local(async move {
            let sent = timeout(limits::MIRROR_TIME, self.send(body)).await;
            if let Err(error) = sent.unwrap_or(Err(Failure::Timeout)) {
                debug!(target: "http", %error, "a mirrored request failed");
            }
            drop(open);
        });
    }

    async fn send(&self, body: Vec<Frame>) -> Result<(), Failure> {
        let Some(endpoint) = self.cluster.pick(&[], Instant::now()) else {
            return Ok(());
        };
        let (pool, _load) = (&endpoint.pool, endpoint.add_load());
        let request = (&self.head, self.version, !body.is_empty());
        let mut upstream = pool.send(&endpoint.host, request).await?;
        for frame in body {
            upstream.send(frame).map_err(Failure::Upstream)?;
        }
        let mut has_body = loop {
            let head = poll_fn(|cx| {
                let _: Poll<_> = upstream.poll_flush(cx);
                upstream.poll_head(cx)
            });
            if let (Head { status: 200.., .. }, has_body) = head.await? {
                break has_body;
            }
        };
        while has_body {
            let frame = poll_fn(|cx| upstream.poll_frame(cx)).await;
            has_body = matches!(frame.map_err(Failure::Upstream)?, Frame::Data(_));
        }
        pool.release(upstream);
        Ok(())
    }
}

impl<H> Drop for Open<H> {
    fn drop(&mut self) {
        self.0.mirrors.update(|open| open - 1);
        self.1.release(self.2);
    }
}
