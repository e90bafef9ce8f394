//! Learns from a SOCKS5 client where its connection is going.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use culvert_control::Resolve;
use culvert_mesh::canonical;
use culvert_net::{Io, OrigDstAddr};
use culvert_proto::socks5::{self, Host, Parsed, Refusal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connection::{Downstream, Error};
use crate::workload::WorkloadState;

/// Allows for the look-up of a name.
const DEADLINE: Duration = Duration::from_secs(15);

/// The client is told of success before anything is dialled, as a captured one is by its kernel.
pub(super) async fn negotiate(
    workload: &WorkloadState,
    downstream: &mut Downstream,
) -> Result<OrigDstAddr, Error> {
    let (socket, unread) = downstream.socket_mut().ok_or(Error::Unrelayable)?;
    let exchange = async {
        receive(socket, unread, socks5::greeting).await?;
        socket.write_all(&socks5::WELCOME).await?;
        let (host, port) = receive(socket, unread, socks5::request).await?;
        let ip = match (host, &workload.proxy.resolver) {
            (Host::Address(ip), _) => Some(ip),
            (Host::Name(name), Some(resolver)) => resolver.address_of(workload, &name).await,
            (Host::Name(name), None) => {
                let name = name.trim_end_matches('.').to_ascii_lowercase();
                let found = workload.resolve(&name).await;
                found.ok().and_then(|all| all.first().copied())
            }
        };
        let Some(ip) = ip else {
            return Err(refuse(socket, Refusal::HostUnreachable).await);
        };
        socket.write_all(&socks5::SUCCEEDED).await?;
        Ok(OrigDstAddr(canonical(SocketAddr::new(ip, port))))
    };
    match timeout(DEADLINE, exchange).await {
        Ok(outcome) => outcome.map_err(|error| Error::Socks5(error.to_string())),
        Err(_) => Err(Error::Socks5(format!("no SOCKS5 request in {DEADLINE:?}"))),
    }
}

/// Takes one message off the front of `unread`, which it fills from `socket`.
async fn receive<T>(
    socket: &mut TcpStream,
    unread: &mut Vec<u8>,
    parse: fn(&[u8]) -> Parsed<T>,
) -> io::Result<T> {
    loop {
        match parse(unread) {
            Ok(Some((message, length))) => {
                unread.drain(..length);
                return Ok(message);
            }
            Ok(None) if socket.read_buf(unread).await? > 0 => {}
            Ok(None) => return Err(io::Error::other("it ended before its SOCKS5 request")),
            Err(refusal) => return Err(refuse(socket, refusal).await),
        }
    }
}

async fn refuse(socket: &mut TcpStream, refusal: Refusal) -> io::Error {
    // A reset could overtake the reply.
    socket.close_on_drop();
    drop(socket.write_all(&refusal.reply()).await);
    io::Error::other(refusal)
}
