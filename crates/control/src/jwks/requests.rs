//! The way for a request whose token no key verifies to wait for its issuer's keys.

use std::time::Duration;

use culvert_policy::KeySource;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

/// How long a request waits for keys before it is refused.
const WAIT: Duration = Duration::from_secs(2);
const QUEUE: usize = 256;

/// A source, and what is dropped when there is nothing more to wait for.
pub(super) type KeyRequest = (KeySource, oneshot::Sender<()>);

/// Reaches the task that fetches keys, from any thread.
#[derive(Clone)]
pub struct KeyRequests(mpsc::Sender<KeyRequest>);

impl KeyRequests {
    pub(super) fn channel() -> (Self, mpsc::Receiver<KeyRequest>) {
        let (sender, receiver) = mpsc::channel(QUEUE);
        (Self(sender), receiver)
    }

    /// Waits until the fetch that a refused token has caused is over, and any new keys are in force.
    /// It returns at once if no fetch is allowed yet, or the source is failing.
    pub async fn fetched(&self, source: KeySource) {
        let (waiter, released) = oneshot::channel();
        let wait = async {
            self.0.send((source, waiter)).await.ok()?;
            released.await.ok()
        };
        let _ = timeout(WAIT, wait).await;
    }
}
