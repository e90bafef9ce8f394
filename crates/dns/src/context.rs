//! What the DNS proxy needs to know of a pod.

use std::cell::RefCell;

use culvert_mesh::View;

use crate::{Cache, Hosts, SocketFactory};

/// The pod whose queries are served.
pub trait PodContext: SocketFactory + 'static {
    /// The mesh as the pod sees it. `None` while the pod is unknown.
    fn view(&self) -> Option<View>;

    /// The proxy's own look-ups, which learn from the answers that the pod gets.
    fn hosts(&self) -> Option<&Hosts> {
        None
    }

    /// Where the upstream servers' answers to this pod are kept.
    fn cache(&self) -> Option<&RefCell<Cache>> {
        None
    }

    /// Whether another process may read the very sockets that are served.
    fn shares_sockets(&self) -> bool {
        false
    }
}
