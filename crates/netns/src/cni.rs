//! The CNI agent's end of ZDS, by which a node proxy is given its pods.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use culvert_istio_api::zds::{self, Hello, Payload, Response};
use prost::Message;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, accept_with,
    recv, sendmsg,
};
use socket2::{Domain, SockAddr, Socket, Type};

/// The real agent reads no more of a packet.
const MAX_PACKET: usize = 1024;

/// The socket that proxies dial.
#[derive(Debug)]
pub struct Listener(Socket);

impl Listener {
    /// Listens at `path`. No call of this or of its sessions waits longer than `timeout`.
    pub fn bind(path: &Path, timeout: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        socket.listen(8)?;
        socket.set_read_timeout(Some(timeout))?;
        Ok(Self(socket))
    }

    /// Waits for a proxy to connect and say hello.
    pub fn accept(&self) -> io::Result<Session> {
        // A socket with a timeout is interrupted even by the end of a child process.
        let socket = Socket::from(retry_on_intr(|| {
            accept_with(&self.0, SocketFlags::CLOEXEC)
        })?);
        socket.set_read_timeout(self.0.read_timeout()?)?;
        let session = Session(socket);
        match session.receive::<Hello>()?.version {
            zds::VERSION => Ok(session),
            other => Err(io::Error::other(format!("the proxy speaks ZDS {other}"))),
        }
    }
}

/// One proxy's connection.
#[derive(Debug)]
pub struct Session(Socket);

impl Session {
    /// Sends a request, with the network namespace of the pod that it adds.
    pub fn send(&self, payload: Payload, namespace: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let payload = Some(payload);
        let packet = zds::Request { payload }.encode_to_vec();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if namespace.is_some() {
            control.push(SendAncillaryMessage::ScmRights(namespace.as_slice()));
        }
        let packet = [IoSlice::new(&packet)];
        sendmsg(&self.0, &packet, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Waits for the answer to a request, and gives the error in it, if there is one.
    pub fn ack(&self) -> io::Result<Result<(), String>> {
        let ack = self.receive::<Response>()?.ack;
        let error = ack.ok_or(io::ErrorKind::InvalidData)?.error;
        Ok(if error.is_empty() { Ok(()) } else { Err(error) })
    }

    fn receive<M: Message + Default>(&self) -> io::Result<M> {
        let mut packet = [0; MAX_PACKET];
        match retry_on_intr(|| recv(&self.0, &mut packet, RecvFlags::TRUNC))? {
            (_, length @ 1..=MAX_PACKET) => Ok(M::decode(&packet[..length])?),
            (_, 0) => Err(io::ErrorKind::UnexpectedEof.into()),
            (_, length) => Err(io::Error::other(format!("a packet of {length} bytes"))),
        }
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
