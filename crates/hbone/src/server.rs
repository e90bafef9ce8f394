//! The side of a tunnel that answers.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_net::Io;
use culvert_proto::Role;
use culvert_proto::tls::Handshake;
use http::{HeaderMap, StatusCode};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use crate::driver::{SharedTunnel, StreamHandle, Tunnel, accept_shortcut, drive};
use crate::handshake::{Established, handshake};
use crate::state::TunnelState;
use crate::{Request, Response, Settings, Stream, StreamError, TunnelError};

/// An inbound tunnel whose handshake is done.
pub struct ServerTunnel {
    pub(crate) tunnel: SharedTunnel,
    peer_certificates: Vec<CertificateDer<'static>>,
    server_name: Option<String>,
}

impl ServerTunnel {
    pub(crate) fn restored(tunnel: SharedTunnel) -> Self {
        Self {
            tunnel,
            peer_certificates: Vec::new(),
            server_name: None,
        }
    }

    /// Runs the TLS handshake on `socket`. `config` must have `enable_secret_extraction` set.
    pub async fn accept(
        mut socket: impl Io,
        config: Arc<ServerConfig>,
        settings: Arc<Settings>,
    ) -> Result<Self, TunnelError> {
        let Established {
            transport,
            peer_certificates,
            server_name,
            session,
        } = handshake(&mut socket, Handshake::server(config)?, &settings)
            .await
            .inspect_err(|error| error.record(&settings.limits.hits))?;
        let state = TunnelState::new(Role::Server, &settings, Instant::now());
        let tunnel = Tunnel::new(state, transport, Box::new(socket), settings);
        let tunnel = Rc::new(RefCell::new(tunnel));
        if let Some(session) = session {
            accept_shortcut(&tunnel, session);
        }
        Ok(Self {
            tunnel,
            peer_certificates,
            server_name,
        })
    }

    /// The client's certificates, leaf first.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        &self.peer_certificates
    }

    /// The name that the client asked for, in lower case. HBONE clients usually send none.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// Starts to drain once `lifetime` has passed.
    pub fn retire_after(&self, lifetime: Duration) {
        self.tunnel
            .borrow_mut()
            .retire_after(lifetime, Instant::now());
    }

    /// Moves the tunnel's bytes until it ends, calling `on_request` for each CONNECT.
    ///
    /// When `drain` resolves, the client is told to open no more streams, and the tunnel closes
    /// after its last. Dropping this future resets them all.
    pub async fn serve(
        self,
        mut on_request: impl FnMut(Request, Responder),
        drain: impl Future<Output = ()>,
    ) -> TunnelError {
        drop(self.peer_certificates);
        let on_request = |handle, request| on_request(request, Responder(handle));
        let mut driver = pin!(drive(self.tunnel.clone(), on_request));
        tokio::select! {
            biased;
            end = &mut driver => return end,
            () = drain => self.tunnel.borrow_mut().drain(Instant::now()),
        }
        driver.await
    }
}

/// The means to answer one CONNECT. Dropping it resets the stream.
#[must_use]
pub struct Responder(StreamHandle);

impl Responder {
    /// Resolves if the client gives up. Work for the request should then stop.
    pub async fn cancelled(&self) -> StreamError {
        self.0.cancelled().await
    }

    /// Answers 200.
    pub fn accept(mut self, headers: HeaderMap) -> Stream {
        self.0.respond(&Response {
            status: StatusCode::OK,
            headers,
        });
        Stream(self.0)
    }

    /// Answers with an error status, and ends the stream.
    pub fn reject(mut self, status: StatusCode) {
        self.0.respond(&status.into());
    }
}
