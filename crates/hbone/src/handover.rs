//! Moves a tunnel to another process, unseen by its peer.
//!
//! One nonce on two records would break AES-GCM, so one process at most may be able to seal. The
//! record layer is therefore never copied while it is in use: freezing takes it out of the tunnel.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use culvert_codec::Wiped;
use culvert_net::Io;
use culvert_proto::Role;
use culvert_proto::h2::StreamId;
use tokio::net::TcpStream;

use crate::driver::{FrozenTransport, SharedTunnel, StreamHandle, Tunnel, cut_when};
use crate::{ClientTunnel, Relay, SavedTunnel, ServerTunnel, Settings, Stream, TlsError};

impl Relay {
    /// The stream's id in its tunnel.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// Its tunnel.
    pub fn tunnel(&self) -> OpenTunnel {
        OpenTunnel(self.0.tunnel.clone())
    }

    /// Calls `f` with the socket that it was given, unless it has ended.
    pub fn with_socket<T>(&self, f: impl FnOnce(&mut dyn Any) -> T) -> Option<T> {
        self.0.tunnel.borrow_mut().socket(Some(self.0.id)).map(f)
    }
}

impl ClientTunnel {
    /// A handle to it.
    pub fn tunnel(&self) -> OpenTunnel {
        OpenTunnel(self.tunnel.clone())
    }
}

impl ServerTunnel {
    /// A handle to it.
    pub fn tunnel(&self) -> OpenTunnel {
        OpenTunnel(self.tunnel.clone())
    }
}

/// A tunnel of either role.
pub struct OpenTunnel(SharedTunnel);

impl OpenTunnel {
    /// Notes what revocation lists call the peer's certificates. It moves with the tunnel.
    pub fn set_peer_path(&self, path: &[[u8; 16]]) {
        *self.0.borrow_mut().peer_path() = path.to_vec();
    }

    /// What [`set_peer_path`](Self::set_peer_path) was given.
    pub fn peer_path(&self) -> Vec<[u8; 16]> {
        self.0.borrow_mut().peer_path().clone()
    }

    /// Resets its streams with [`TunnelError::Revoked`](crate::TunnelError::Revoked), and closes
    /// it, if `revoked` resolves while it is open.
    pub fn cut_when(&self, revoked: impl Future<Output = ()> + 'static) {
        cut_when(&self.0, revoked);
    }

    /// A number that no other tunnel of this process has.
    pub fn id(&self) -> u64 {
        self.0.borrow().id()
    }

    /// A copy of its own socket, if it still has one.
    pub fn copy_socket(&self) -> io::Result<Option<OwnedFd>> {
        let tunnel = &mut *self.0.borrow_mut();
        let socket = tunnel
            .socket(None)
            .and_then(|it| it.downcast_ref::<TcpStream>());
        socket.map(|it| it.as_fd().try_clone_to_owned()).transpose()
    }

    /// Has it take no new streams, and freezes it if the relays of `ids`, in order, are all that it
    /// has open. With `resets_others`, any other stream is reset. A tunnel under
    /// [`RecordLayer::Rustls`](crate::RecordLayer::Rustls) is never frozen, nor is one that runs
    /// inside another.
    ///
    /// The thread must run no task until the result is thawed or dropped.
    pub fn freeze(
        self,
        ids: &[StreamId],
        resets_others: bool,
    ) -> Option<(FrozenTunnel, SavedTunnel)> {
        let (saved, transport) = {
            let tunnel = &mut *self.0.borrow_mut();
            tunnel.drain(Instant::now());
            if tunnel.socket(None).is_some_and(|it| !it.is::<TcpStream>()) {
                return None;
            }
            tunnel.freeze(ids, resets_others)?
        };
        Some((FrozenTunnel(Some(self.0), transport), saved))
    }
}

/// A tunnel that can neither seal nor write. Dropping it wipes its secrets, closes our copy of its
/// socket, and resets the streams whose relays have not been dropped.
#[must_use]
pub struct FrozenTunnel(Option<SharedTunnel>, Option<FrozenTransport>);

impl FrozenTunnel {
    /// Its traffic secrets and sequence numbers. Once another process can act on these, the tunnel
    /// must not be thawed.
    pub fn secrets(&self) -> Wiped {
        let encode = |it: &FrozenTransport| culvert_codec::encode(&it.records, Instant::now());
        self.1.as_ref().map(encode).unwrap_or_default()
    }

    /// Goes on with it in this process.
    pub fn thaw(mut self) {
        if let Some(tunnel) = self.0.take() {
            tunnel.borrow_mut().thaw(self.1.take());
        }
    }
}

impl Drop for FrozenTunnel {
    fn drop(&mut self) {
        self.0.iter().for_each(|it| it.borrow_mut().release());
    }
}

/// A tunnel from another process, which must be started as one from a handshake is.
pub enum RestoredTunnel {
    /// One that opened its streams.
    Client(ClientTunnel),
    /// One that answered them.
    Server(ServerTunnel),
}

impl SavedTunnel {
    /// Rebuilds the tunnel around its `socket` and its [secrets](FrozenTunnel::secrets). Gives its
    /// streams in order. Each must be relayed or dropped before the tunnel's first turn.
    pub fn restore(
        self,
        socket: Option<impl Io>,
        secrets: &[u8],
        settings: Arc<Settings>,
    ) -> Result<(RestoredTunnel, Vec<Stream>), TlsError> {
        let (role, ids, now) = (
            self.role(),
            Vec::from_iter(self.stream_ids()),
            Instant::now(),
        );
        let records = || culvert_codec::decode(secrets, now).map_err(|_| TlsError::Cipher);
        let transport = match socket {
            Some(socket) => Some((records()?, Box::new(socket) as Box<dyn Io>)),
            None => None,
        };
        let tunnel = Rc::new(RefCell::new(Tunnel::restore(
            self, transport, settings, now,
        )?));
        let stream = |id| Stream(StreamHandle::restored(tunnel.clone(), id));
        let streams = ids.into_iter().map(stream).collect();
        let tunnel = match role {
            Role::Client => RestoredTunnel::Client(ClientTunnel::restored(tunnel)),
            Role::Server => RestoredTunnel::Server(ServerTunnel::restored(tunnel)),
        };
        Ok((tunnel, streams))
    }
}
