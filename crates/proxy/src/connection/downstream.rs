//! The side of a connection that faces its client: a socket, or a CONNECT stream in a tunnel.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use culvert_hbone::{Responder, Stream};
use culvert_identity::SpiffeId;
use culvert_mesh::egress::{HostSource, Name};
use culvert_net::{ClientAddr, OrigDstAddr, RelayLimits};
use http::HeaderMap;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::error::Error;
use super::peek::{self, PeekError};
use super::request::ConnectRequest;
use crate::accounts::Permit;

/// A connection that has not been relayed yet. Dropping it resets it.
pub(crate) struct Downstream {
    pub(crate) peer: PeerInfo,
    /// A stream has its tunnel's.
    pub(crate) destination: OrigDstAddr,
    /// `None` for a socket.
    pub(crate) request: Option<ConnectRequest>,
    transport: Transport,
}

/// What is known of a connection's client for as long as the connection lasts.
pub(crate) struct PeerInfo {
    pub(crate) source: ClientAddr,
    /// `None` for a socket.
    pub(crate) tunnel: Option<Rc<InboundTunnel>>,
    /// The connection, in the account that its buffers count against too.
    pub(crate) permit: Permit,
}

/// What the streams of one tunnel share.
pub(crate) struct InboundTunnel {
    /// What the client proved in the handshake.
    pub(crate) identity: SpiffeId,
    pub(crate) server_name: Option<Box<str>>,
    /// Our address that the client connected to.
    pub(crate) accepted: OrigDstAddr,
    /// The tunnel's socket, which stays open until its last stream has gone.
    pub(crate) permit: Permit,
}

enum Transport {
    /// With the bytes that peeking has taken from it.
    Socket(TcpStream, Vec<u8>),
    Connect(ConnectStream),
}

/// It has one of the two: the responder until the 200 is sent, and the stream after that.
struct ConnectStream {
    responder: Option<Responder>,
    stream: Option<Stream>,
}

/// A downstream that has been accepted, and is ready to be relayed.
pub(crate) enum DownstreamIo {
    /// With the bytes that must be relayed before any that are read from it.
    Socket(TcpStream, Vec<u8>),
    Stream(Stream),
}

impl Downstream {
    /// `socket` must come from a listener that [resets on close](crate::sockets::reset_on_close).
    pub(crate) fn socket(peer: PeerInfo, destination: OrigDstAddr, socket: TcpStream) -> Self {
        Self {
            peer,
            destination,
            request: None,
            transport: Transport::Socket(socket, Vec::new()),
        }
    }

    pub(crate) fn stream(
        peer: PeerInfo,
        destination: OrigDstAddr,
        request: ConnectRequest,
        responder: Responder,
    ) -> Self {
        Self {
            peer,
            destination,
            request: Some(request),
            transport: Transport::Connect(ConnectStream {
                responder: Some(responder),
                stream: None,
            }),
        }
    }

    /// The address of a socket on our side, which redirection makes differ from its destination.
    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        match &self.transport {
            Transport::Socket(socket, _) => socket.local_addr().ok().map(culvert_mesh::canonical),
            Transport::Connect(_) => None,
        }
    }

    /// A socket, with the bytes that have been taken from it and are still to be relayed.
    pub(crate) fn socket_mut(&mut self) -> Option<(&mut TcpStream, &mut Vec<u8>)> {
        match &mut self.transport {
            Transport::Socket(socket, unread) => Some((socket, unread)),
            Transport::Connect(_) => None,
        }
    }

    /// Reads the host that the client names in its first bytes. They are still relayed.
    ///
    /// The client of a stream sends nothing before its 200, so this sends that, and any later
    /// refusal is a reset.
    pub(crate) async fn peek_host(&mut self, source: HostSource) -> Result<Name, PeekError> {
        match &mut self.transport {
            Transport::Socket(socket, unread) => peek::read(socket, source, unread).await,
            Transport::Connect(connect) => {
                let stream = connect.accept(HeaderMap::new);
                peek::read(connect.stream.insert(stream), source, &mut Vec::new()).await
            }
        }
    }

    /// Waits until the client of a stream has sent more than `seen`, and appends that. It is still relayed. False if
    /// no more will come. Like [`Self::peek_host`], this answers a CONNECT request.
    pub(crate) async fn peek(&mut self, seen: &mut Vec<u8>) -> bool {
        let Transport::Connect(connect) = &mut self.transport else {
            return false;
        };
        let stream = connect.accept(HeaderMap::new);
        connect.stream.insert(stream).peek(seen).await
    }

    /// Runs `work`, or drops it if the client gives up on a CONNECT request that has no answer yet.
    pub(crate) async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let cancelled = async {
            match &self.transport {
                Transport::Connect(ConnectStream {
                    responder: Some(responder),
                    ..
                }) => responder.cancelled().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            error = cancelled => Err(Error::Cancelled(error)),
            result = work => result,
        }
    }

    /// Answers a CONNECT request with 200 and `headers`, unless peeking has answered it.
    pub(super) fn accept(self, headers: impl FnOnce() -> HeaderMap) -> (PeerInfo, DownstreamIo) {
        let io = match self.transport {
            Transport::Socket(socket, unread) => DownstreamIo::Socket(socket, unread),
            Transport::Connect(mut connect) => DownstreamIo::Stream(connect.accept(headers)),
        };
        (self.peer, io)
    }

    /// Answers a CONNECT request with the status of `error`. Anything else is reset, which is all
    /// that a client can be told once its connect has succeeded.
    pub(super) async fn reject(self, error: &Error) {
        /// Without this pause, the reset could reach a client in `connect`, in its first write or in its
        /// first read, as chance has it. Clients treat the three differently.
        const FIRST_BYTES: Duration = Duration::from_millis(20);
        match self.transport {
            Transport::Connect(ConnectStream {
                responder: Some(responder),
                ..
            }) if !matches!(error, Error::Cancelled(_)) => responder.reject(error.status()),
            Transport::Socket(socket, unread) if unread.is_empty() => {
                drop(timeout(FIRST_BYTES, socket.readable()).await);
            }
            _ => {}
        }
    }
}

impl ConnectStream {
    fn accept(&mut self, headers: impl FnOnce() -> HeaderMap) -> Stream {
        let accepted = self.responder.take().map(|it| it.accept(headers()));
        (accepted.or(self.stream.take())).expect("a CONNECT has a responder or a stream")
    }
}

impl PeerInfo {
    /// `None` is plaintext.
    pub(crate) fn identity(&self) -> Option<&SpiffeId> {
        self.tunnel.as_ref().map(|tunnel| &tunnel.identity)
    }

    pub(crate) fn limits(&self) -> &Arc<RelayLimits> {
        &self.permit.account.settings.limits
    }

    /// Its connection to `destination`, as policy sees it.
    pub(crate) fn connection(&self, destination: SocketAddr) -> culvert_policy::Connection {
        let connection = culvert_policy::Connection::new(self.source.ip(), destination);
        let Some(tunnel) = &self.tunnel else {
            return connection;
        };
        let connection = connection.with_principal(tunnel.identity.principal());
        match &tunnel.server_name {
            Some(name) => connection.with_sni(name),
            None => connection,
        }
    }
}
