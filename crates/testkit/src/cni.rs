//! A scripted CNI agent: the server's end of ZDS, as a dialogue. Failures panic.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use culvert_istio_api::workload::Workload;
use culvert_istio_api::zds::{self, Add, Del, Hello, Keep, Payload, Response, WorkloadInfo};
use prost::Message;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, accept_with,
    recv, sendmsg,
};
use socket2::{Domain, SockAddr, Socket, Type};
use tempfile::TempDir;

/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);
/// The real agent reads no more of a packet.
const MAX_PACKET: usize = 1024;

/// The socket that proxies dial.
pub struct Agent {
    listener: Socket,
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
        let agent = Self {
            listener: Socket::new(Domain::UNIX, Type::SEQPACKET, None).expect("a socket"),
            path: dir.path().join(name),
            _dir: dir,
        };
        let listener = &agent.listener;
        SockAddr::unix(agent.path())
            .and_then(|address| listener.bind(&address))
            .and_then(|()| listener.listen(8))
            .and_then(|()| listener.set_read_timeout(Some(DEADLINE)))
            .expect("a listening socket");
        agent
    }

    /// The value for `INPOD_UDS`.
    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    /// Waits for a proxy to connect and say hello.
    #[track_caller]
    pub fn accept(&self) -> Session {
        // A socket with a timeout is interrupted even by the end of a child process.
        let accepted = retry_on_intr(|| accept_with(&self.listener, SocketFlags::CLOEXEC));
        let socket = Socket::from(accepted.expect("a proxy to connect"));
        socket.set_read_timeout(Some(DEADLINE)).expect("a socket");
        let session = Session(socket);
        assert_eq!(session.receive::<Hello>().version, zds::VERSION);
        session
    }
}

/// One proxy's connection. Each request gives the error in its ack, if there is one.
pub struct Session(Socket);

impl Session {
    /// Hands over the network namespace of the pod that `workload` describes.
    #[track_caller]
    pub fn add(&self, workload: &Workload, namespace: impl AsFd) -> Result<(), String> {
        self.request(add(workload), &[namespace.as_fd()])
    }

    /// Sends what [`Self::add`] does, to a proxy that is not expected to answer.
    #[must_use]
    pub fn offer(self, workload: &Workload, namespace: impl AsFd) -> Self {
        self.send(add(workload), &[namespace.as_fd()]);
        self
    }

    /// The same for [`Self::snapshot_sent`].
    #[must_use]
    pub fn offer_snapshot(self) -> Self {
        self.send(Payload::SnapshotSent(()), &[]);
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
        self.request(Payload::Keep(Keep { uid }), &[])
    }

    /// Says that the pod has gone.
    #[track_caller]
    pub fn delete(&self, workload: &Workload) -> Result<(), String> {
        let uid = pod_uid(workload);
        self.request(Payload::Del(Del { uid }), &[])
    }

    /// Says that every pod has been named.
    #[track_caller]
    pub fn snapshot_sent(&self) -> Result<(), String> {
        self.request(Payload::SnapshotSent(()), &[])
    }

    #[track_caller]
    fn request(&self, payload: Payload, descriptors: &[BorrowedFd<'_>]) -> Result<(), String> {
        self.send(payload, descriptors);
        match self.receive::<Response>().ack.expect("an ack").error {
            error if error.is_empty() => Ok(()),
            error => Err(error),
        }
    }

    #[track_caller]
    fn send(&self, payload: Payload, descriptors: &[BorrowedFd<'_>]) {
        let payload = Some(payload);
        let packet = zds::Request { payload }.encode_to_vec();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        let packet = [IoSlice::new(&packet)];
        sendmsg(&self.0, &packet, &mut control, SendFlags::NOSIGNAL).expect("a connected proxy");
    }

    #[track_caller]
    fn receive<M: Message + Default>(&self) -> M {
        let mut packet = [0; MAX_PACKET];
        let received = retry_on_intr(|| recv(&self.0, &mut packet, RecvFlags::TRUNC));
        let (_, length) = received.expect("a packet from the proxy");
        assert!(
            (1..=MAX_PACKET).contains(&length),
            "a packet of {length} bytes"
        );
        M::decode(&packet[..length]).expect("a ZDS message")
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
