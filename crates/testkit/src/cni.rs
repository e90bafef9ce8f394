//! A scripted CNI agent: the server's end of ZDS, as a dialogue. Failures panic.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use culvert_istio_api::workload::Workload;
use culvert_istio_api::zds::{Add, Del, Keep, Payload, WorkloadInfo};
use culvert_netns::cni;
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};
use tempfile::TempDir;

/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// The socket that proxies dial.
pub struct Agent {
    listener: cni::Listener,
    path: PathBuf,
    _dir: Arc<TempDir>,
}

impl Agent {
    /// Listens in a new temporary folder.
    pub fn start() -> Self {
        Self::start_in(tempfile::tempdir().expect("a temporary folder").into())
    }

    /// Listens in `dir`, which the proxies of one node share.
    pub fn start_in(dir: Arc<TempDir>) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let name = format!("ztunnel-{}.sock", STARTED.fetch_add(1, Ordering::Relaxed));
        let path = dir.path().join(name);
        Self {
            listener: cni::Listener::bind(&path, DEADLINE).expect("a listening socket"),
            path,
            _dir: dir,
        }
    }

    /// The value for `INPOD_UDS`.
    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    /// Waits for a proxy to connect and say hello.
    #[track_caller]
    pub fn accept(&self) -> Session {
        Session(self.listener.accept().expect("a proxy to connect"))
    }
}

/// One proxy's connection. Each request gives the error in its ack, if there is one.
pub struct Session(cni::Session);

impl Session {
    /// Hands over the network namespace of the pod that `workload` describes.
    #[track_caller]
    pub fn add(&self, workload: &Workload, namespace: impl AsFd) -> Result<(), String> {
        self.request(add(workload), Some(namespace.as_fd()))
    }

    /// Sends what [`Self::add`] does, to a proxy that is not expected to answer.
    #[must_use]
    pub fn offer(self, workload: &Workload, namespace: impl AsFd) -> Self {
        self.send(add(workload), Some(namespace.as_fd()));
        self
    }

    /// The same for [`Self::snapshot_sent`].
    #[must_use]
    pub fn offer_snapshot(self) -> Self {
        self.send(Payload::SnapshotSent(()), None);
        self
    }

    /// Waits for the proxy to close the connection without a word.
    #[track_caller]
    pub fn expect_hang_up(self) {
        let received = retry_on_intr(|| recv(&self.0, &mut [0], RecvFlags::empty()));
        assert_eq!(received, Ok((0, 0)));
    }

    /// Says that the pod is still there, without its namespace.
    #[track_caller]
    pub fn keep(&self, workload: &Workload) -> Result<(), String> {
        let uid = pod_uid(workload);
        self.request(Payload::Keep(Keep { uid }), None)
    }

    /// Says that the pod has gone.
    #[track_caller]
    pub fn delete(&self, workload: &Workload) -> Result<(), String> {
        let uid = pod_uid(workload);
        self.request(Payload::Del(Del { uid }), None)
    }

    /// Says that every pod has been named.
    #[track_caller]
    pub fn snapshot_sent(&self) -> Result<(), String> {
        self.request(Payload::SnapshotSent(()), None)
    }

    #[track_caller]
    fn request(&self, payload: Payload, namespace: Option<BorrowedFd<'_>>) -> Result<(), String> {
        self.send(payload, namespace);
        self.0.ack().expect("an ack")
    }

    #[track_caller]
    fn send(&self, payload: Payload, namespace: Option<BorrowedFd<'_>>) {
        self.0.send(payload, namespace).expect("a connected proxy");
    }
}

fn add(workload: &Workload) -> Payload {
    Payload::Add(Add {
        uid: pod_uid(workload),
        workload_info: Some(WorkloadInfo {
            name: workload.name.clone(),
            namespace: workload.namespace.clone(),
            service_account: workload.service_account.clone(),
        }),
    })
}

/// The pod's uid in Kubernetes, which is not its uid in xDS.
pub fn pod_uid(workload: &Workload) -> String {
    format!("uid-of-{}-{}", workload.namespace, workload.name)
}
