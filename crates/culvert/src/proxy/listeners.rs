//! The sockets on which one workload's traffic arrives.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use tracing::error;

use super::Network;
use super::accept::Acceptor;
use super::site::Site;
use super::sockets::{BACKLOG, Dialler, do_not_pace, reset_on_close};
use crate::config::{Listener, Role, cannot_listen};

/// Where Istio's rules send DNS queries, on loopback.
const DNS_PORT: u16 = 15053;

#[derive(Default)]
pub(super) struct Listeners {
    tcp: Vec<(TcpListener, Arc<Role>)>,
    dns: Vec<(UdpSocket, TcpListener)>,
    /// The name and address of each.
    pub(super) bound: Vec<(&'static str, SocketAddr)>,
}

impl Listeners {
    pub(super) fn bind(
        wanted: &[Listener],
        with_dns: bool,
        dialler: &Dialler,
        network: &Network,
    ) -> Result<Self> {
        let mut all = Self::default();
        for listener in wanted {
            let (name, address) = (listener.role.name(), listener.address);
            let socket = listen(listener, dialler, network)
                .map_err(|error| cannot_listen(name, address, &error))?;
            all.bound.push((name, socket.local_addr()?));
            all.tcp.push((socket, Arc::new(listener.role.clone())));
        }

        let has_ipv6 = wanted.iter().any(|listener| listener.address.is_ipv6());
        let loopback = [
            IpAddr::from(Ipv4Addr::LOCALHOST),
            Ipv6Addr::LOCALHOST.into(),
        ];
        for ip in loopback
            .into_iter()
            .filter(|ip| with_dns && (has_ipv6 || ip.is_ipv4()))
        {
            let address = SocketAddr::new(ip, DNS_PORT);
            match listen_for_dns(address, dialler, network) {
                Ok(sockets) => {
                    all.bound.push(("dns", address));
                    all.dns.push(sockets);
                }
                // The pod has IPv6 turned off.
                Err(error) if ip.is_ipv6() && error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => return Err(cannot_listen("dns", address, &error)),
            }
        }
        Ok(all)
    }

    /// Serves each until the proxy drains or the pod is removed.
    pub(super) fn serve(self, site: &Rc<Site>, acceptor: &Rc<Acceptor>) {
        for (listener, role) in self.tcp {
            spawn(site, acceptor.clone().accept(site.clone(), listener, role));
        }
        let Some(resolver) = &site.shared.resolver else {
            return;
        };
        for (udp, tcp) in self.dns {
            let stop = &site.drain;
            spawn(
                site,
                culvert_dns::serve_udp(resolver.clone(), site.clone(), udp, stop.clone()),
            );
            spawn(
                site,
                culvert_dns::serve_tcp(resolver.clone(), site.clone(), tcp, stop.clone()),
            );
        }
    }
}

fn spawn(site: &Site, listener: impl Future<Output = io::Result<()>> + 'static) {
    site.tasks.spawn(async move {
        if let Err(error) = listener.await {
            error!(target: "proxy", %error, "a listener failed");
        }
    });
}

/// Accepted sockets inherit a listener's options, which saves each of them as many system calls.
fn listen(listener: &Listener, dialler: &Dialler, network: &Network) -> io::Result<TcpListener> {
    let socket = dialler.tcp(network, listener.address)?;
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
    if matches!(listener.role, Role::Outbound) || listener.address.ip().is_loopback() {
        do_not_pace(&socket);
    }
    listen_on(socket, listener.address, dialler)
}

fn listen_for_dns(
    address: SocketAddr,
    dialler: &Dialler,
    network: &Network,
) -> io::Result<(UdpSocket, TcpListener)> {
    let udp = dialler.marked(network, Domain::for_address(address), Type::DGRAM)?;
    udp.set_reuse_port(dialler.shares_ports())?;
    udp.bind(&address.into())?;
    let tcp = listen_on(dialler.tcp(network, address)?, address, dialler)?;
    Ok((udp.into(), tcp))
}

fn listen_on(socket: Socket, address: SocketAddr, dialler: &Dialler) -> io::Result<TcpListener> {
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(dialler.shares_ports())?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    if dialler.shares_ports() {
        // The proxy that is being replaced then has no connection half set up when it is told to
        // stop. Without this, the two merely share the port.
        let _ = culvert_sys::prefer_later_listener(socket.as_fd());
    }
    Ok(socket.into())
}
