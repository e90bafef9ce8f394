//! Opening connections, and keeping count of them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anyhow::Context as _;
use culvert_http_proxy::Proxy;
use culvert_results::{Histogram, Moments};
use rustls::pki_types::ServerName;
use tokio::io::ReadBuf;
use tokio::net::{TcpStream, UdpSocket, UnixStream};
use tokio_rustls::TlsConnector;

use super::handshake::Tls;
use super::resolve::Resolver;
use super::transport::Io;
use super::tunnel::{Hbone, Tunnels};
use super::{Cause, Failure, Url, proxy};
use crate::cli::Flags;
use crate::clock::{self, Nanos};

/// A name that changes its addresses all through a soak must not fill the memory.
const MAX_ADDRESSES: usize = 256;

/// The way to a target.
pub(crate) struct Route {
    resolver: Resolver,
    keep_address: bool,
    unix_socket: Option<String>,
    hbone: Option<Arc<Hbone>>,
    /// The HTTP proxy that is asked for a tunnel, and the target.
    connect_through: Option<(Proxy, Url)>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Route {
    /// With `alpn`, connections use TLS and offer those protocols.
    pub(super) fn new(flags: &Flags, url: &Url, alpn: Option<&[&[u8]]>) -> anyhow::Result<Self> {
        Self::beside(&[], flags, url, alpn)
    }

    /// The same, with the certificates that `others` of the same run have read.
    fn beside(
        others: &[Arc<Self>],
        flags: &Flags,
        url: &Url,
        alpn: Option<&[&[u8]]>,
    ) -> anyhow::Result<Self> {
        let connection = &flags.connection;
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let (host, port) = match connection.resolve.as_str() {
            "" => (url.host.as_str(), url.port),
            other => split_port(other).unwrap_or((other, url.port)),
        };
        let secure = |alpn| {
            let name = ServerName::try_from(url.host.clone());
            let name = name.with_context(|| format!("{:?} is not a valid TLS name", url.host))?;
            let connector = match others.iter().find_map(|other| other.tls.as_ref()) {
                Some((connector, _)) => connector.clone(),
                None => crate::tls::client(&flags.tls, alpn)?.into(),
            };
            anyhow::Ok((connector, name))
        };
        Ok(Self {
            resolver: Resolver::new(connection, host, port),
            keep_address: connection.no_reresolve,
            unix_socket: given(&connection.unix_socket),
            hbone: match others.first() {
                Some(other) => other.hbone.clone(),
                None => Hbone::new(flags)?.map(Arc::new),
            },
            connect_through: None,
            tls: alpn.map(secure).transpose()?,
        })
    }

    /// The same, but by way of the HTTP proxy that the environment names, if it applies.
    pub(super) fn for_http(
        others: &[Arc<Self>],
        flags: &Flags,
        url: &Url,
        alpn: Option<&[&[u8]]>,
    ) -> anyhow::Result<Self> {
        let mut route = Self::beside(others, flags, url, alpn)?;
        if let Some(proxy) = proxy::choose(flags, url)? {
            route.resolver = Resolver::new(&flags.connection, &proxy.host, proxy.port);
            route.connect_through = url.is_secure().then(|| (proxy, url.clone()));
        }
        Ok(route)
    }

    /// Whether connections go straight to the target's address.
    pub(super) fn is_direct(&self) -> bool {
        self.unix_socket.is_none() && self.hbone.is_none()
    }

    /// Fails if the target's name has no address.
    pub(crate) async fn check_name(&self) -> Result<(), Failure> {
        if self.unix_socket.is_none() {
            self.resolver.look_up().await?;
        }
        Ok(())
    }
}

/// `None` unless `address` ends in a port. An IPv6 address needs brackets for that.
fn split_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let host = bracketed.or((!host.contains(':')).then_some(host))?;
    Some((host, port.parse().ok()?))
}

/// What became of one of `-c` connections over a run, its replacements included.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConnectionStats {
    /// The seconds that each attempt to connect took.
    pub(crate) sockets: Moments,
    pub(crate) addresses: BTreeMap<String, u64>,
    /// Counted by the TCP, UDP and bulk clients.
    pub(crate) sent: u64,
    pub(crate) received: u64,
    /// In bulk: the bytes that the target is known to have read.
    pub(crate) delivered: u64,
}

/// What the dialers of one thread share.
#[derive(Default)]
pub(crate) struct SharedDialState {
    /// How long each connection took to open.
    pub(crate) times: RefCell<Histogram>,
    tunnels: Tunnels,
}

/// Opens one of `-c` connections, as often as it takes.
pub(crate) struct Dialer {
    route: Arc<Route>,
    address: Cell<Option<SocketAddr>>,
    shared: Rc<SharedDialState>,
    pub(crate) usage: Rc<RefCell<ConnectionStats>>,
}

impl Dialer {
    pub(crate) fn new(route: Arc<Route>, shared: Rc<SharedDialState>) -> Self {
        Self {
            route,
            address: Cell::new(None),
            shared,
            usage: Rc::default(),
        }
    }

    /// A dialer for another origin of a mix, whose connections count with this one's.
    pub(super) fn toward(&self, route: Arc<Route>) -> Self {
        Self {
            usage: self.usage.clone(),
            ..Self::new(route, self.shared.clone())
        }
    }

    /// The `kept` connection if it is still fit for a call, or else a new one.
    #[inline]
    pub(super) async fn reuse(&self, kept: Option<Stream>) -> Result<Stream, Failure> {
        if let Some(mut stream) = kept
            && stream.is_idle().await
        {
            return Ok(stream);
        }
        self.connect().await
    }

    /// Boxed, which keeps the large state of a handshake out of every call's future.
    pub(super) fn connect(&self) -> Pin<Box<impl Future<Output = Result<Stream, Failure>>>> {
        Box::pin(async move {
            let (mut io, _attempt) = self.open().await?;
            if let Some((proxy, url)) = &self.route.connect_through {
                let tunnel = proxy.connect(&mut io, &url.host, url.port).await;
                tunnel.map_err(|error| {
                    Failure::new(Cause::Tunnel, format!("the HTTP proxy {proxy}: {error}"))
                })?;
            }
            let Some((connector, name)) = &self.route.tls else {
                return Ok(Stream {
                    io,
                    h2: None,
                    cut: false,
                });
            };
            let tls = Tls::connect(connector, name, io).await?;
            Ok(Stream {
                h2: Some(tls.chose_h2()),
                io: Box::new(tls),
                cut: false,
            })
        })
    }

    async fn open(&self) -> Result<(Box<dyn Io>, Attempt<'_>), Failure> {
        if let Some(path) = &self.route.unix_socket {
            let attempt = self.attempt(path.clone());
            let stream = UnixStream::connect(path).await;
            let stream = stream.map_err(|error| Failure::connecting(path, &error))?;
            return Ok((Box::new(stream), attempt));
        }
        let address = self.address().await?;
        if let Some(hbone) = &self.route.hbone {
            let proxy = hbone.resolver.next().await?;
            let attempt = self.attempt(address.to_string());
            let stream = hbone.open(&self.shared.tunnels, proxy, address).await?;
            return Ok((Box::new(stream), attempt));
        }
        let attempt = self.attempt(address.to_string());
        let stream = TcpStream::connect(address).await;
        let stream = stream.map_err(|error| Failure::connecting(address, &error))?;
        stream.set_nodelay(true)?;
        Ok((Box::new(stream), attempt))
    }

    pub(super) async fn connect_udp(&self) -> Result<UdpSocket, Failure> {
        let address = self.address().await?;
        let _attempt = self.attempt(address.to_string());
        let local: SocketAddr = match address {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let failed = |error| Failure::connecting(address, &error);
        let socket = UdpSocket::bind(local).await.map_err(failed)?;
        socket.connect(address).await.map_err(failed)?;
        Ok(socket)
    }

    async fn address(&self) -> Result<SocketAddr, Failure> {
        if let Some(address) = self.address.get().filter(|_| self.route.keep_address) {
            return Ok(address);
        }
        let address = self.route.resolver.next().await?;
        self.address.set(Some(address));
        Ok(address)
    }

    fn attempt(&self, address: String) -> Attempt<'_> {
        let addresses = &mut self.usage.borrow_mut().addresses;
        let fits = addresses.len() < MAX_ADDRESSES || addresses.contains_key(&address);
        let address = if fits { address } else { "others".into() };
        *addresses.entry(address).or_default() += 1;
        Attempt {
            dialer: self,
            start: clock::now(),
        }
    }
}

/// Counts a socket and its time when dropped, so that failed and abandoned attempts count too.
struct Attempt<'a> {
    dialer: &'a Dialer,
    start: Nanos,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let time = clock::now() - self.start;
        self.dialer.shared.times.borrow_mut().record(time);
        let mut usage = self.dialer.usage.borrow_mut();
        usage.sockets.record(clock::seconds(time));
    }
}

/// An open connection.
pub(super) struct Stream {
    pub(super) io: Box<dyn Io>,
    /// With TLS: whether the server chose HTTP/2.
    pub(super) h2: Option<bool>,
    /// Whether it has ended without TLS's `close_notify`.
    pub(super) cut: bool,
}

impl Stream {
    /// Reads into `buffer`, and returns what came. Nothing means the end.
    #[inline]
    pub(super) fn poll_read<'a>(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &'a mut [u8],
    ) -> Poll<io::Result<&'a [u8]>> {
        let mut unfilled = ReadBuf::new(buffer);
        match ready!(Pin::new(&mut *self.io).poll_read(cx, &mut unfilled)) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Poll::Ready(Err(error)),
            // Many servers close without TLS's notice. The reply's framing tells if it is whole.
            read => {
                self.cut |= read.is_err();
                let length = unfilled.filled().len();
                Poll::Ready(Ok(&buffer[..length]))
            }
        }
    }

    /// Sends `bytes` from `*sent` on, and moves `sent` along.
    #[inline]
    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        sent: &mut usize,
    ) -> Poll<io::Result<()>> {
        while *sent < bytes.len() {
            match ready!(Pin::new(&mut *self.io).poll_write(cx, &bytes[*sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => *sent += written,
            }
        }
        Pin::new(&mut *self.io).poll_flush(cx)
    }

    pub(super) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.io).poll_shutdown(cx)
    }

    /// Whether the peer has neither closed nor sent anything since the last reply. This is asked
    /// before a request is sent, so a new connection is not a retry. It costs no system call.
    #[inline]
    pub(super) async fn is_idle(&mut self) -> bool {
        poll_fn(|cx| Poll::Ready(self.poll_read(cx, &mut [0]).is_pending())).await
    }
}
