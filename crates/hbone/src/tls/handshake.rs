//! Runs a TLS handshake over a socket.

use rustls::ProtocolVersion;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Records, TlsError, Unbuffered};
use crate::{Endpoint, Settings, TunnelError};

/// What a finished handshake leaves.
pub(crate) struct Established {
    pub(crate) records: Box<dyn Records>,
    /// What the peer sent after its last handshake record.
    pub(crate) unread: Vec<u8>,
    pub(crate) peer_certificates: Vec<CertificateDer<'static>>,
}

/// Runs the handshake to its end, or to the handshake deadline.
pub(crate) async fn handshake(
    socket: &mut impl Endpoint,
    mut connection: Unbuffered,
    settings: &Settings,
) -> Result<Established, TunnelError> {
    let unread = tokio::time::timeout(
        settings.handshake_timeout,
        exchange(socket, &mut connection),
    )
    .await
    .map_err(|_| TunnelError::HandshakeTimeout)??;

    let state = connection.state();
    // A peer that names no protocol is given the benefit of the doubt until the HTTP/2 preface.
    if state.protocol_version() != Some(ProtocolVersion::TLSv1_3)
        || state
            .alpn_protocol()
            .is_some_and(|protocol| protocol != b"h2")
    {
        return Err(TlsError::Unsupported.into());
    }
    let peer_certificates = state.peer_certificates().unwrap_or_default().to_vec();
    Ok(Established {
        records: connection.into_records(settings)?,
        unread,
        peer_certificates,
    })
}

async fn exchange(
    socket: &mut impl Endpoint,
    connection: &mut Unbuffered,
) -> Result<Vec<u8>, TunnelError> {
    /// A flight with a short certificate chain fits one read.
    const READ: usize = 4096;

    let mut unread = Vec::new();
    loop {
        socket.write_all(&connection.take_outgoing()).await?;
        if !connection.state().is_handshaking() {
            return Ok(unread);
        }

        unread.reserve(READ);
        if socket.read_buf(&mut unread).await? == 0 {
            return Err(TunnelError::Disconnected);
        }
        // Record types run from change_cipher_spec to application_data.
        if !matches!(unread[0], 20..=23) {
            return Err(TlsError::NotTls.into());
        }

        match connection.read_handshake(&unread) {
            Ok(used) => drop(unread.drain(..used)),
            Err(error) => {
                // The alert is a courtesy. Our own error is the one to report.
                let _ = socket.write_all(&connection.take_outgoing()).await;
                return Err(error.into());
            }
        }
    }
}
