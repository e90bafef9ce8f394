//! The side of a tunnel that opens streams.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_net::Io;
use culvert_proto::Role;
use culvert_proto::tls::Handshake;
use futures_util::FutureExt;
use http::StatusCode;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;

use crate::driver::{SharedTunnel, StreamHandle, Tunnel, drive, offer_shortcut};
use crate::handshake::{Established, handshake};
use crate::state::TunnelState;
use crate::{Request, Response, Settings, Stream, StreamError, TunnelError};

/// An outbound tunnel whose handshake is done.
pub struct ClientTunnel {
    pub(crate) tunnel: SharedTunnel,
    peer_certificates: Vec<CertificateDer<'static>>,
    kept: Option<Box<dyn Any>>,
}

impl ClientTunnel {
    pub(crate) fn restored(tunnel: SharedTunnel) -> Self {
        Self {
            tunnel,
            peer_certificates: Vec::new(),
            kept: None,
        }
    }

    /// Runs the TLS handshake on `socket`. `config` must have `enable_secret_extraction` set.
    ///
    /// In TLS 1.3 a client finishes before the server has verified its certificate, so a refusal
    /// shows as the failure of the first stream.
    pub async fn connect(
        mut socket: impl Io,
        config: Arc<ClientConfig>,
        settings: Arc<Settings>,
    ) -> Result<Self, TunnelError> {
        let Established {
            transport,
            peer_certificates,
            session,
            ..
        } = handshake(&mut socket, Handshake::client(config)?, &settings)
            .await
            .inspect_err(|error| error.record(&settings.limits.hits))?;
        let state = TunnelState::new(Role::Client, &settings, Instant::now());
        let tunnel = Tunnel::new(state, transport, Box::new(socket), settings);
        let tunnel = Rc::new(RefCell::new(tunnel));
        if let Some(session) = session {
            offer_shortcut(&tunnel, session);
        }
        Ok(Self {
            tunnel,
            peer_certificates,
            kept: None,
        })
    }

    /// The server's certificates, leaf first.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        &self.peer_certificates
    }

    /// Opens no stream once `lifetime` has passed.
    pub fn retire_after(&self, lifetime: Duration) {
        self.tunnel
            .borrow_mut()
            .retire_after(lifetime, Instant::now());
    }

    /// Opens no stream at all.
    pub fn drain(&self) {
        self.tunnel.borrow_mut().drain(Instant::now());
    }

    /// Has `value` dropped when the tunnel ends.
    pub fn keep(&mut self, value: impl Any) {
        self.kept = Some(Box::new(value));
    }

    /// Splits the tunnel into its handle, and the future that must be spawned to move its bytes.
    ///
    /// The future ends, with the reason, when the tunnel fails, drains or has been idle too long.
    pub fn start(self) -> (Client, impl Future<Output = TunnelError>) {
        let (client, kept) = (Client(self.tunnel.clone()), self.kept);
        (
            client,
            drive(self.tunnel, |_, _| {}).inspect(|_| drop(kept)),
        )
    }
}

/// A handle to a running outbound tunnel.
#[derive(Clone)]
pub struct Client(pub(crate) SharedTunnel);

impl Client {
    /// Sends a CONNECT, and waits for its answer.
    pub async fn open(&self, request: &Request) -> Result<(Response, Stream), StreamError> {
        let handle = StreamHandle::open(&self.0, request)?;
        let timeout = self.0.borrow().settings().response_timeout;
        let response = tokio::time::timeout(timeout, handle.response())
            .await
            .map_err(|_| StreamError::ResponseTimeout)??;
        match response.status {
            StatusCode::OK => Ok((response, Stream(handle))),
            status => Err(StreamError::Rejected(status)),
        }
    }

    /// Opens no more streams, and closes the tunnel after its last.
    pub fn drain(&self) {
        self.0.borrow_mut().drain(Instant::now());
    }
}
