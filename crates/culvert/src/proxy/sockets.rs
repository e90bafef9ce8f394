//! Listening, dialling, and the socket options that capture depends on.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_mesh::canonical;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::config::{Listener, OriginalSource, Role, Sockets};

pub(super) const BACKLOG: i32 = 4096;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Binds a listener, and returns it with its address.
///
/// Accepted sockets inherit its options, which saves each of them as many system calls.
pub(super) fn listen(
    listener: &Listener,
    options: &Sockets,
) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = new_socket(listener.address, options)?;
    socket.set_reuse_address(true)?;
    if listener.address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if matches!(listener.role, Role::Outbound | Role::CapturedPlaintext) {
        // Needed only under TPROXY rules, and those need the same privilege.
        let _ = socket.set_ip_transparent_v4(true);
    }
    if !matches!(listener.role, Role::Hbone) {
        reset_on_close(&socket, true)?;
    }
    socket.bind(&listener.address.into())?;
    socket.listen(BACKLOG)?;
    let address = socket.local_addr()?.as_socket().unwrap_or(listener.address);
    Ok((socket.into(), address))
}

/// Decides whether closing an application's socket is a reset.
///
/// It is one until the flow has ended cleanly. A failure then needs no code to be seen as one, and
/// even a proxy that is killed cannot make a cut transfer look complete.
pub(super) fn reset_on_close(socket: &Socket, reset: bool) -> io::Result<()> {
    socket.set_linger(reset.then_some(Duration::ZERO))
}

/// Where a connection from `source` was going before it was redirected to us.
pub(super) fn original_destination(
    socket: &TcpStream,
    source: SocketAddr,
) -> io::Result<SocketAddr> {
    let original = match source {
        SocketAddr::V4(_) => SockRef::from(socket).original_dst_v4(),
        SocketAddr::V6(_) => SockRef::from(socket).original_dst_v6(),
    };
    match original.ok().and_then(|address| address.as_socket()) {
        Some(address) => Ok(canonical(address)),
        None => socket.local_addr().map(canonical),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Dialler {
    options: Sockets,
    keeps_source: bool,
}

impl Dialler {
    /// Fails if the options need a privilege that the process lacks.
    pub(super) fn new(options: Sockets) -> Result<Self> {
        let probe = || Socket::new(Domain::IPV4, Type::STREAM, None)?.set_ip_transparent_v4(true);
        let keeps_source = match options.original_source {
            OriginalSource::Off => false,
            OriginalSource::Try => probe().is_ok(),
            OriginalSource::Require => {
                probe().context("ENABLE_ORIG_SRC=true needs CAP_NET_ADMIN or CAP_NET_RAW")?;
                true
            }
        };
        Ok(Self {
            options,
            keeps_source,
        })
    }

    /// Connects to `destination`, as `caller` if that is given and source addresses are kept.
    pub(super) async fn dial(
        self,
        destination: SocketAddr,
        caller: Option<IpAddr>,
    ) -> io::Result<TcpStream> {
        let socket = new_socket(destination, &self.options)?;
        let is_usable =
            |ip: &IpAddr| *ip != destination.ip() && ip.is_ipv4() == destination.is_ipv4();
        if let Some(caller) = caller.filter(|ip| self.keeps_source && is_usable(ip)) {
            // The option is the same one for both families.
            socket.set_ip_transparent_v4(true)?;
            socket.bind(&SocketAddr::new(caller, 0).into())?;
        }
        let connect = TcpSocket::from_std_stream(socket.into()).connect(destination);
        timeout(DIAL_TIMEOUT, connect)
            .await
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
    }
}

fn new_socket(address: SocketAddr, options: &Sockets) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_tcp_nodelay(true)?;
    if let Some(mark) = options.mark {
        socket.set_mark(mark)?;
    }
    if let Some(keepalive) = options.keepalive {
        let probes = TcpKeepalive::new()
            .with_time(keepalive.time)
            .with_interval(keepalive.interval);
        socket.set_tcp_keepalive(&probes.with_retries(keepalive.retries))?;
    }
    if options.user_timeout.is_some() {
        socket.set_tcp_user_timeout(options.user_timeout)?;
    }
    Ok(socket)
}
