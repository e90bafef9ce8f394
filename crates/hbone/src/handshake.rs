//! Runs a TLS handshake over a socket.

use std::io::{self, ErrorKind};
use std::time::Duration;

use culvert_net::Io;
use culvert_proto::Role;
use culvert_proto::tls::{Handshake, SessionId, TlsError};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::state::TransportState;
use crate::{Settings, TunnelError};

/// How long a peer that has been refused is given to read the alert.
const LINGER: Duration = Duration::from_secs(1);
/// What it may still send meanwhile.
const MAX_DISCARDED: u64 = 64 * 1024;

/// What a finished handshake leaves.
pub(crate) struct Established {
    pub(crate) transport: TransportState,
    pub(crate) peer_certificates: Vec<CertificateDer<'static>>,
    pub(crate) server_name: Option<String>,
    /// `None` if the tunnel is to have no shortcut.
    pub(crate) session: Option<SessionId>,
}

/// Runs the handshake to its end, or to the handshake deadline.
pub(crate) async fn handshake(
    socket: &mut impl Io,
    mut connection: Handshake,
    settings: &Settings,
) -> Result<Established, TunnelError> {
    let exchange = exchange(socket, &mut connection);
    let unread = match timeout(settings.handshake_timeout, exchange).await {
        Ok(Ok(unread)) => unread,
        Ok(Err(error)) => {
            // The alert is a courtesy. Our own error is the one to report.
            let _ = timeout(LINGER, send_alert(socket, &mut connection)).await;
            return Err(error);
        }
        Err(_) => return Err(TunnelError::HandshakeTimeout),
    };

    let state = connection.state();
    // A peer that names no protocol is given the benefit of the doubt until the HTTP/2 preface.
    if state.alpn_protocol().is_some_and(|it| it != b"h2") {
        return Err(TlsError::Unsupported.into());
    }
    let peer_certificates = state.peer_certificates().unwrap_or_default().to_vec();
    let server_name = connection.server_name().map(str::to_owned);
    let session = connection.session_id().filter(|_| settings.shortcut);
    let records = connection.finish(settings.record_layer, settings.records_per_key)?;
    Ok(Established {
        transport: TransportState::new(records, unread),
        peer_certificates,
        server_name,
        session,
    })
}

async fn exchange(
    socket: &mut impl Io,
    connection: &mut Handshake,
) -> Result<Vec<u8>, TunnelError> {
    /// A flight with a short certificate chain fits one read.
    const READ: usize = 4096;

    let mut unread = Vec::new();
    loop {
        let flight = connection.take_outgoing();
        socket.write_all(&flight).await.map_err(interrupted)?;
        if !connection.state().is_handshaking() {
            return Ok(unread);
        }

        unread.reserve(READ);
        if socket.read_buf(&mut unread).await.map_err(interrupted)? == 0 {
            return Err(TunnelError::HandshakeInterrupted);
        }
        // Record types run from change_cipher_spec to application_data.
        if !matches!(unread[0], 20..=23) {
            return Err(TlsError::NotTls.into());
        }

        let used = connection.read(&unread)?;
        unread.drain(..used);
    }
}

/// Sends the alert, if there is one, and waits for the peer to close.
///
/// A client writes before it learns that it was refused. Closing at once would answer that with a
/// reset, which can overtake the alert.
async fn send_alert(socket: &mut impl Io, connection: &mut Handshake) -> io::Result<()> {
    let alert = connection.take_outgoing();
    if alert.is_empty() {
        return Ok(());
    }
    socket.write_all(&alert).await?;
    if connection.role() == Role::Server {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket.take(MAX_DISCARDED), &mut tokio::io::sink()).await?;
    }
    Ok(())
}

fn interrupted(error: io::Error) -> TunnelError {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => TunnelError::HandshakeInterrupted,
        _ => error.into(),
    }
}
