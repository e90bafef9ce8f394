//! How an endpoint's port passes from a draining proxy to its successor.
//!
//! A draining proxy answers probes and scrapes for as long as nobody else wants the port. It listens
//! on an abstract Unix socket that is named after the address, and gives the port up when that is
//! dialled. Only one process ever has the port, and one that is not draining never gives it up.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use culvert_handover::SharedListeners;
use culvert_proxy::{BIND_PATIENCE, BIND_RETRY};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};
use tokio::time::sleep;
use tracing::warn;

use crate::readiness::Readiness;

/// Bounds what the kernel holds for a client that does not read.
const SEND_BUFFER: u32 = 256 * 1024;
const BACKLOG: u32 = 1024;

/// Listens on `address`, taking it from a proxy that is draining or is just about to.
pub(super) async fn bind(
    name: &str,
    address: SocketAddr,
    shared: &SharedListeners,
) -> io::Result<TcpListener> {
    let give_up = Instant::now() + BIND_PATIENCE;
    loop {
        match shared.take_or_bind(name, address, || listen(address)?.into_std()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < give_up => {
                drop(UnixStream::connect(offer_path(address)).await);
                sleep(BIND_RETRY).await;
            }
            outcome => return TcpListener::from_std(outcome?),
        }
    }
}

/// Resolves once this proxy is draining and a successor has asked for `address`.
pub(super) async fn wanted(address: SocketAddr, readiness: &Readiness) {
    readiness.draining().await;
    let asked = async { UnixListener::bind(offer_path(address))?.accept().await };
    if let Err(error) = asked.await {
        warn!(target: "shutdown", %address, %error, "cannot wait for a successor; closing the port");
    }
}

/// Abstract names belong to a network namespace, as ports do, and vanish with their process.
fn offer_path(address: SocketAddr) -> String {
    format!("\0culvert/draining/{address}")
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.set_send_buffer_size(SEND_BUFFER)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
