//! The sockets on which one workload's traffic arrives.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use culvert_handover::SharedListeners;
use socket2::{Domain, Socket, Type};

use crate::config::{Listener, ListenerKind};
use crate::netns::NetworkNamespace;
use crate::sockets::{BACKLOG, Dialer, do_not_pace, reset_on_close};

/// How long a starting proxy waits for a port. Its predecessor may only just have been told to stop.
pub const BIND_PATIENCE: Duration = Duration::from_secs(2);
/// The pause between two tries at that port.
pub const BIND_RETRY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Listeners {
    pub(crate) tcp: Vec<(TcpListener, Arc<ListenerKind>)>,
    pub(crate) dns: Vec<(UdpSocket, TcpListener)>,
    /// The name and address of each.
    pub(crate) bound: Vec<(&'static str, SocketAddr)>,
}

impl Listeners {
    pub(crate) fn bind(
        wanted: &[Listener],
        dns: &[SocketAddr],
        dialer: &Dialer,
        netns: &NetworkNamespace,
        shared: &SharedListeners,
    ) -> Result<Self> {
        let mut all = Self::default();
        for listener in wanted {
            let (name, address) = (listener.kind.name(), listener.address);
            let bind = || retry_bind(netns, || listen(listener, dialer, netns));
            let socket = (shared.take_or_bind(name, address, bind))
                .map_err(|error| cannot_listen(name, address, &error))?;
            all.bound.push((name, socket.local_addr()?));
            all.tcp.push((socket, Arc::new(listener.kind.clone())));
        }

        for &address in dns {
            match listen_for_dns(address, dialer, netns, shared) {
                Ok(sockets) => {
                    all.bound.push(("dns", address));
                    all.dns.push(sockets);
                }
                // The pod has IPv6 turned off.
                Err(error)
                    if address.is_ipv6() && error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => return Err(cannot_listen("dns", address, &error)),
            }
        }
        Ok(all)
    }
}

/// The error for a listener that could not be bound.
pub fn cannot_listen(name: &str, address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => format!(
            "stop the program that has port {}, or choose another",
            address.port()
        ),
        io::ErrorKind::PermissionDenied => {
            "low ports need CAP_NET_BIND_SERVICE, PACKET_MARK needs CAP_NET_ADMIN, and a node proxy CAP_SYS_ADMIN".to_owned()
        }
        _ => "check that this machine has the address".to_owned(),
    };
    anyhow::anyhow!("cannot listen on {address} ({name}): {error}; {advice}")
}

/// Blocks, and so waits only in the process's own namespace, where listeners are bound at start-up.
/// A node's pod is tried again later.
fn retry_bind<T>(netns: &NetworkNamespace, bind: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let give_up = Instant::now() + BIND_PATIENCE;
    let can_wait = || matches!(netns, NetworkNamespace::Own) && Instant::now() < give_up;
    loop {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && can_wait() => {
                thread::sleep(BIND_RETRY)
            }
            outcome => return outcome,
        }
    }
}

/// Accepted sockets inherit a listener's options, which saves each of them as many system calls.
fn listen(
    listener: &Listener,
    dialer: &Dialer,
    netns: &NetworkNamespace,
) -> io::Result<TcpListener> {
    let socket = dialer.tcp(netns, listener.address)?;
    if listener.address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if matches!(
        listener.kind,
        ListenerKind::Outbound | ListenerKind::CapturedPlaintext
    ) {
        // Needed only under TPROXY rules, and those need the same privilege.
        let _ = socket.set_ip_transparent_v4(true);
    }
    if !matches!(listener.kind, ListenerKind::Hbone) {
        reset_on_close(&socket, true)?;
    }
    if matches!(listener.kind, ListenerKind::Outbound) || listener.address.ip().is_loopback() {
        do_not_pace(&socket);
    }
    listen_on(socket, listener.address, dialer)
}

fn listen_for_dns(
    address: SocketAddr,
    dialer: &Dialer,
    netns: &NetworkNamespace,
    shared: &SharedListeners,
) -> io::Result<(UdpSocket, TcpListener)> {
    let udp = || {
        let udp = dialer.marked(netns, Domain::for_address(address), Type::DGRAM)?;
        udp.set_reuse_port(dialer.shares_ports())?;
        udp.bind(&address.into())?;
        Ok(udp.into())
    };
    let tcp = || listen_on(dialer.tcp(netns, address)?, address, dialer);
    Ok((
        shared.take_or_bind("dns-udp", address, || retry_bind(netns, udp))?,
        shared.take_or_bind("dns-tcp", address, || retry_bind(netns, tcp))?,
    ))
}

fn listen_on(socket: Socket, address: SocketAddr, dialer: &Dialer) -> io::Result<TcpListener> {
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(dialer.shares_ports())?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    if dialer.shares_ports() {
        // The proxy that is being replaced then has no connection half set up when it is told to
        // stop. Without this, the two merely share the port.
        let _ = culvert_sys::prefer_later_listener(socket.as_fd());
    }
    Ok(socket.into())
}
