//! Dialling, and the socket options that capture depends on.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_mesh::canonical;
use culvert_net::ClientAddr;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::{OriginalSource, Sockets};
use crate::local_dials::{LocalDial, LocalDials};
use crate::netns::NetworkNamespace;
use crate::workload::LocalWorkload;

pub(crate) const BACKLOG: i32 = 4096;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Draws of a source port before a dial goes ahead with one that may be in use.
const PORT_DRAWS: usize = 8;

/// Decides whether closing an application's socket is a reset.
///
/// It is one until the flow has ended cleanly. A failure then needs no code to be seen as one, and
/// even a proxy that is killed cannot make a cut transfer look complete.
pub(crate) fn reset_on_close(socket: &Socket, reset: bool) -> io::Result<()> {
    socket.set_linger(reset.then_some(Duration::ZERO))
}

/// For a socket whose peer is on this host, so that no link needs protecting.
///
/// Where the default is BBR, its pacing sets a timer for every burst, which in a virtual machine
/// costs more than the copy. Reno is always available, and never paces.
pub(crate) fn do_not_pace(socket: &Socket) {
    // Only speed depends on it.
    let _ = socket.set_tcp_congestion(b"reno");
}

/// Where a connection from `source` was going before it was redirected to us.
pub(crate) fn original_destination(
    socket: &std::net::TcpStream,
    ClientAddr(source): ClientAddr,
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

fn start_connect(socket: &Socket, destination: SocketAddr) -> io::Result<()> {
    match rustix::net::connect(socket, &destination) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

async fn finish_connect(socket: Socket) -> io::Result<TcpStream> {
    let socket = TcpStream::from_std(socket.into())?;
    let waited = timeout(DIAL_TIMEOUT, socket.ready(Interest::WRITABLE)).await;
    // A dial that has failed always hangs up too.
    match waited
        .map_err(|_| io::ErrorKind::TimedOut)??
        .is_write_closed()
    {
        true => socket.take_error()?.map_or(Ok(socket), Err),
        false => Ok(socket),
    }
}

/// What a socket is dialled for, which decides its options.
#[derive(Clone, Copy)]
pub(crate) enum Dial {
    /// The workload's own application, which sees this caller's address if source addresses are kept.
    Application(IpAddr),
    /// Another host, for a CONNECT stream.
    RemoteForStream,
    /// Another host, for a socket or a tunnel.
    Remote,
}

/// Makes sockets with the configured options.
#[derive(Clone, Copy)]
pub(crate) struct Dialer {
    options: Sockets,
    keeps_source: bool,
}

impl Dialer {
    /// Fails if the options need a privilege that the process lacks.
    pub(crate) fn new(options: Sockets) -> Result<Self> {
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

    /// Whether listeners may share their ports with another proxy's, as they do during a rollout.
    pub(crate) fn shares_ports(&self) -> bool {
        self.options.reuse_port
    }

    /// Connects to `destination` from the network namespace of `local`.
    pub(crate) async fn dial(
        self,
        local: &LocalWorkload,
        destination: SocketAddr,
        kind: Dial,
    ) -> io::Result<TcpStream> {
        let socket = self.socket_for(local, destination, kind)?;
        start_connect(&socket, destination)?;
        finish_connect(socket).await
    }

    /// Dials a pod on this node, and lists that in `dials` as the work of `worker`.
    pub(crate) async fn dial_on_node<'a>(
        self,
        local: &LocalWorkload,
        destination: SocketAddr,
        (dials, worker): (&'a LocalDials, usize),
    ) -> io::Result<(TcpStream, LocalDial<'a>)> {
        let socket = self.socket_for(local, destination, Dial::Remote)?;
        let noted = dials.note(worker, || {
            start_connect(&socket, destination)?;
            let source = socket.local_addr()?.as_socket().unwrap_or(destination);
            Ok((canonical(source), canonical(destination)))
        })?;
        Ok((finish_connect(socket).await?, noted))
    }

    fn socket_for(
        &self,
        local: &LocalWorkload,
        destination: SocketAddr,
        kind: Dial,
    ) -> io::Result<Socket> {
        // The kernel routes nothing from another host's address to loopback.
        let is_usable = |ip: &IpAddr| {
            *ip != destination.ip()
                && ip.is_ipv4() == destination.is_ipv4()
                && (ip.is_loopback() || !destination.ip().is_loopback())
        };
        let socket = match kind {
            Dial::Application(caller) if self.keeps_source && is_usable(&caller) => {
                self.bound_to(caller, local)?
            }
            _ => self.tcp(&local.netns, destination)?,
        };
        if matches!(kind, Dial::Application(_)) {
            do_not_pace(&socket);
        }
        if !matches!(kind, Dial::Remote) {
            // The server may have accepted by the time that the caller gives up on the dial.
            reset_on_close(&socket, true)?;
        }
        Ok(socket)
    }

    fn bound_to(&self, caller: IpAddr, local: &LocalWorkload) -> io::Result<Socket> {
        let any_port = SocketAddr::new(caller, 0);
        // Each stays bound, so that its port is not drawn again.
        let mut passed_over = Vec::new();
        loop {
            let socket = self.tcp(&local.netns, any_port)?;
            // The option is the same one for both families.
            socket.set_ip_transparent_v4(true)?;
            socket.bind(&any_port.into())?;
            let source = || socket.local_addr().ok()?.as_socket();
            if !local.has_plaintext_from(source) || passed_over.len() == PORT_DRAWS {
                return Ok(socket);
            }
            passed_over.push(socket);
        }
    }

    /// A TCP socket of `address`'s family, with the configured options.
    pub(crate) fn tcp(&self, netns: &NetworkNamespace, address: SocketAddr) -> io::Result<Socket> {
        let socket = self.marked(netns, Domain::for_address(address), Type::STREAM)?;
        socket.set_tcp_nodelay(true)?;
        if let Some(keepalive) = self.options.keepalive {
            let probes = TcpKeepalive::new()
                .with_time(keepalive.time)
                .with_interval(keepalive.interval);
            socket.set_tcp_keepalive(&probes.with_retries(keepalive.retries))?;
        }
        if self.options.user_timeout.is_some() {
            socket.set_tcp_user_timeout(self.options.user_timeout)?;
        }
        Ok(socket)
    }

    /// A socket that the redirect rules leave alone.
    pub(crate) fn marked(
        &self,
        netns: &NetworkNamespace,
        domain: Domain,
        kind: Type,
    ) -> io::Result<Socket> {
        let socket = netns.socket(domain, kind)?;
        if let Some(mark) = self.options.mark {
            socket.set_mark(mark)?;
        }
        Ok(socket)
    }
}
