//! The TLS handshake, and the likely cause when it fails.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustls::pki_types::ServerName;
use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::transport::Io;
use super::{Cause, Failure};

/// A TLS connection whose errors name their likely cause. In TLS 1.3 the server judges our
/// certificate after our side of the handshake is over, so its refusal arrives here.
pub(super) struct Tls(TlsStream<Box<dyn Io>>);

impl Tls {
    pub(super) async fn connect(
        connector: &TlsConnector,
        name: &ServerName<'static>,
        io: Box<dyn Io>,
    ) -> Result<Self, Failure> {
        let stream = connector.connect(name.clone(), io).await;
        stream.map(Self).map_err(|error| {
            let detail = match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    format!(
                        "{error}; the server hung up, so the port may not speak TLS, \
                         or may not serve this name or this caller"
                    )
                }
                _ => explain(error).to_string(),
            };
            Failure::new(Cause::Tls, format!("TLS handshake: {detail}"))
        })
    }

    pub(super) fn chose_h2(&self) -> bool {
        self.0.get_ref().1.alpn_protocol() == Some(b"h2")
    }

    /// A server that refuses us sends an alert and closes, which a write may be the first to notice.
    /// The alert then says more than the write's error.
    #[inline]
    fn poll_written<T>(
        &mut self,
        cx: &mut Context<'_>,
        written: io::Result<T>,
    ) -> Poll<io::Result<T>> {
        if written.is_err()
            && let Err(alert) = ready!(Pin::new(&mut self.0).poll_fill_buf(cx))
            && alert.kind() == ErrorKind::InvalidData
        {
            return Poll::Ready(Err(explain(alert)));
        }
        Poll::Ready(written)
    }
}

impl AsyncRead for Tls {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map_err(explain)
    }
}

impl AsyncWrite for Tls {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write(cx, bytes));
        self.poll_written(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write_vectored(cx, slices));
        self.poll_written(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.0).poll_flush(cx));
        self.poll_written(cx, flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// Adds the likely cause to the error's text, which is all that `h2` keeps of it.
#[cold]
fn explain(error: io::Error) -> io::Error {
    let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
    match inner.and_then(likely_cause) {
        Some(cause) => io::Error::new(error.kind(), format!("{error}; {cause}")),
        None => error,
    }
}

fn likely_cause(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::InvalidMessage(_) => "if the port does not speak TLS, use http://",
        Error::InvalidCertificate(problem) => match problem {
            Certificate::UnknownIssuer => {
                "give the server's root with -cacert; if you have, \
                 the server may have left an intermediate certificate out of its chain"
            }
            Certificate::BadSignature => {
                "the root that is trusted may be another of the same name; check -cacert"
            }
            Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
                "put one of the certificate's names in the URL, and the address in -resolve; \
                 a certificate with no DNS name, as a mesh's has, needs -k or -hbone"
            }
            Certificate::Expired
            | Certificate::ExpiredContext { .. }
            | Certificate::NotValidYet
            | Certificate::NotValidYetContext { .. } => {
                "renew the server's certificate, or check this machine's clock"
            }
            _ => "-k skips the check of the server's certificate",
        },
        Error::PeerIncompatible(_) | Error::AlertReceived(Alert::ProtocolVersion) => {
            "the server may be too old: loadgen needs TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20"
        }
        Error::AlertReceived(alert) => match alert {
            Alert::CertificateRequired => {
                "the server wants a client certificate; give -cert and -key"
            }
            Alert::CertificateExpired => "the server finds -cert expired, or not valid yet",
            Alert::UnknownCA => {
                "the server does not trust the issuer of -cert, \
                 or -cert lacks an intermediate certificate"
            }
            Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::AccessDenied => {
                "the server wants a client certificate that it trusts; check -cert and -key"
            }
            Alert::HandshakeFailure | Alert::InsufficientSecurity => {
                "the server may want a client certificate (-cert and -key), \
                 or have no cipher suite with ECDHE and AES-GCM or ChaCha20"
            }
            Alert::UnrecognisedName | Alert::InternalError => {
                "the server may have no certificate for this host; \
                 put its name in the URL, and the address in -resolve"
            }
            Alert::NoApplicationProtocol => {
                "the server speaks none of the protocols offered in ALPN"
            }
            _ => return None,
        },
        _ => return None,
    })
}
