//! What a worker is sent by the main thread, and by the workers that accept.

use std::rc::Rc;
use std::sync::Arc;

use culvert_net::{ClientAddr, OrigDstAddr};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::bind::Listeners;
use super::dispatch::dispatch;
use crate::config::ListenerKind;
use crate::metrics::OpenConnection;
use crate::workload::{LocalWorkload, WorkloadState};

pub(crate) enum Command {
    /// Accept on a pod's listeners.
    Listen(Arc<LocalWorkload>, Listeners),
    /// Serve a connection that another worker has accepted.
    Take(Arc<LocalWorkload>, Accepted),
    /// Do something with a pod's connections on this worker.
    Run(Arc<LocalWorkload>, Job),
    /// List the open connections, by the pod's uid.
    List(oneshot::Sender<Vec<(Arc<str>, Vec<OpenConnection>)>>),
}

type Job = Box<dyn FnOnce(&Rc<WorkloadState>) + Send>;

/// A connection that no runtime has yet.
pub(crate) struct Accepted {
    pub(crate) socket: std::net::TcpStream,
    pub(crate) source: ClientAddr,
    pub(crate) destination: OrigDstAddr,
    pub(crate) kind: Arc<ListenerKind>,
}

impl Accepted {
    pub(crate) fn dispatch_to(self, workload: &Rc<WorkloadState>) {
        match TcpStream::from_std(self.socket) {
            Ok(socket) => dispatch(
                workload,
                socket,
                (self.source, self.destination),
                &self.kind,
            ),
            Err(error) => workload.proxy.accept_failed(&self.kind, &error),
        }
    }
}
