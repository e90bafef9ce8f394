//! The CNI agent's socket: one message in each packet, and a descriptor with some.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use culvert_istio_api::zds::{Ack, Hello, Request, Response, VERSION};
use prost::Message;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

/// The agent reads no more than this.
const MAX_REPLY: usize = 1024;

/// Stock ztunnel takes 1,024 bytes, which three names of full length nearly fill.
const MAX_REQUEST: usize = 4096;

/// tokio has no type for sequenced packets, but this one waits on them just as well.
pub(super) struct Agent(UnixDatagram);

/// A request with its descriptors, or why it could not be read.
pub(super) type Packet = Result<(Request, Vec<OwnedFd>), String>;

impl Agent {
    /// Connects, and says hello. The agent then sends its list of pods.
    pub(super) async fn connect(path: &Path) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(path)?)?;
        let agent = Self(UnixDatagram::from_std(socket.into())?);
        agent.send(&Hello { version: VERSION }).await?;
        Ok(agent)
    }

    /// Answers the last request.
    pub(super) async fn ack(&self, outcome: Result<(), String>) -> io::Result<()> {
        let mut error = outcome.err().unwrap_or_default();
        error.truncate(error.floor_char_boundary(MAX_REPLY - 16));
        let ack = Some(Ack { error });
        self.send(&Response { ack }).await
    }

    async fn send(&self, message: &impl Message) -> io::Result<()> {
        self.0.send(&message.encode_to_vec()).await.map(drop)
    }

    /// Nothing is lost if the future is dropped.
    pub(super) async fn receive(&self) -> io::Result<Packet> {
        self.0
            .async_io(Interest::READABLE, || receive(&self.0))
            .await
    }
}

fn receive(socket: &UnixDatagram) -> io::Result<Packet> {
    let mut bytes = [0; MAX_REQUEST];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let received = recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;

    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.bytes == 0 {
        let error = io::Error::new(io::ErrorKind::UnexpectedEof, "the agent hung up");
        return Err(error);
    }
    Ok(if received.flags.contains(ReturnFlags::TRUNC) {
        Err(format!("the request is over {MAX_REQUEST} bytes"))
    } else {
        Request::decode(&bytes[..received.bytes])
            .map(|request| (request, descriptors))
            .map_err(|error| error.to_string())
    })
}
