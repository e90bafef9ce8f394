//! An accepted connection, of any transport.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;

/// A peer that has not finished its TLS handshake by then is dropped.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Who is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Ip(SocketAddr),
    /// With the process that connected, where that is known.
    Unix(Option<u32>),
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Unix(_) => f.write_str("@"),
        }
    }
}

/// A connection that still belongs to the accepting thread's runtime.
pub(super) enum Accepted {
    Tcp(TcpStream, SocketAddr),
    Unix(UnixStream),
}

impl Accepted {
    /// Moves it to the current runtime, so that no other thread is woken for its events.
    pub(super) fn adopt(self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(stream, peer) => Self::Tcp(TcpStream::from_std(stream.into_std()?)?, peer),
            Self::Unix(stream) => Self::Unix(UnixStream::from_std(stream.into_std()?)?),
        })
    }
}

trait Transport: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Transport for T {}

/// A connection that notes when bytes move.
pub(crate) struct Stream {
    transport: Pin<Box<dyn Transport>>,
    pub(crate) peer: Peer,
    /// Under TLS, the cipher suite and the subject of the client's certificate.
    pub(crate) tls: Option<Arc<str>>,
    pub(crate) activity: Arc<Activity>,
}

impl From<Accepted> for Stream {
    fn from(accepted: Accepted) -> Self {
        let (transport, peer): (Pin<Box<dyn Transport>>, _) = match accepted {
            Accepted::Tcp(stream, peer) => (
                Box::pin(stream),
                Peer::Ip((peer.ip().to_canonical(), peer.port()).into()),
            ),
            Accepted::Unix(stream) => {
                let process = stream.peer_cred().ok().and_then(|peer| peer.pid());
                // It is 0 for a process in another container.
                let process = process.filter(|&id| id > 0).map(i32::unsigned_abs);
                (Box::pin(stream), Peer::Unix(process))
            }
        };
        Self {
            transport,
            peer,
            tls: None,
            activity: Arc::default(),
        }
    }
}

impl Stream {
    /// Makes the server's side of a TLS handshake, if there is an acceptor.
    pub(crate) async fn secure(self, acceptor: Option<&TlsAcceptor>) -> io::Result<Self> {
        let Some(acceptor) = acceptor else {
            return Ok(self);
        };
        let handshake = Box::pin(acceptor.accept(self.transport));
        let tls = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
            .await?
            .inspect_err(|error| {
                // A probe that connects and leaves is not worth logging, but a refused certificate
                // is.
                if error.kind() == io::ErrorKind::InvalidData {
                    log!(Warning, "TLS handshake with {} failed: {error}", self.peer);
                }
            })?;
        Ok(Self {
            tls: Some(describe(tls.get_ref().1).into()),
            transport: Box::pin(tls),
            ..self
        })
    }

    fn note<T>(&self, poll: Poll<T>) -> Poll<T> {
        if poll.is_ready() {
            self.activity.moved.store(true, Relaxed);
        }
        poll
    }
}

/// As Fortio's `/debug` words it: `TLS_AES_128_GCM_SHA256 "CN=client"`.
fn describe(session: &rustls::ServerConnection) -> String {
    let suite = session
        .negotiated_cipher_suite()
        .and_then(|suite| suite.suite().as_str());
    let suite = suite.unwrap_or_default().replace("TLS13_", "TLS_");
    let client = session.peer_certificates().and_then(<[_]>::first);
    match client.map(|der| x509_parser::parse_x509_certificate(der)) {
        Some(Ok((_, certificate))) => format!("{suite} {:?}", certificate.subject().to_string()),
        _ => suite,
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = self.transport.as_mut().poll_read(cx, buffer);
        self.note(poll)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = self.transport.as_mut().poll_write(cx, bytes);
        self.note(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = self.transport.as_mut().poll_write_vectored(cx, slices);
        self.note(poll)
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.transport.as_mut().poll_shutdown(cx)
    }
}

/// Tells a connection in use from an idle one, without a timer or a clock reading per request.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    moved: AtomicBool,
    requests: AtomicUsize,
}

impl Activity {
    /// Counts the connection as in use until the result is dropped.
    pub(crate) fn busy(&self) -> impl Drop {
        struct Busy<'a>(&'a AtomicUsize);
        impl Drop for Busy<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.requests.fetch_add(1, Relaxed);
        Busy(&self.requests)
    }

    /// Ends once the connection has been idle for `limit`, or up to a quarter longer.
    pub(crate) async fn idle_for(&self, limit: Duration) {
        const CHECKS: u32 = 4;
        let mut quiet = 0;
        while quiet < CHECKS {
            tokio::time::sleep(limit / CHECKS).await;
            let used = self.moved.swap(false, Relaxed) || self.requests.load(Relaxed) > 0;
            quiet = if used { 0 } else { quiet + 1 };
        }
    }
}
