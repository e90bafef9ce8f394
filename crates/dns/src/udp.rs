//! Serving queries over UDP.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::{io, iter};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::task::coop::consume_budget;
use tokio_util::sync::CancellationToken;

use crate::message::{Query, Transport};
use crate::{PodContext, Resolver, datagram};

/// How many of a socket's queries may wait at once. Each holds a descriptor for each server asked.
const MAX_WAITING: usize = 256;

/// Serves until `stop` is cancelled, then finishes the queries in hand.
///
/// Dropping the future closes every socket at once.
pub async fn serve_udp(
    resolver: Arc<Resolver>,
    context: Rc<dyn PodContext>,
    socket: std::net::UdpSocket,
    stop: CancellationToken,
) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    let server = Server {
        resolver: &resolver,
        context: &*context,
        socket: &socket,
    };
    let mut waiting = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(()) = waiting.next() => {}
            // An error is about one datagram, and the socket outlives it.
            received = datagram::receive(&socket) => match received {
                Ok((bytes, client)) if waiting.len() < MAX_WAITING => {
                    waiting.push(server.serve(bytes, client));
                }
                Ok((bytes, client)) => server.serve_now(&bytes, client),
                Err(_) => {}
            },
        }
        // The pod's connections share this thread.
        consume_budget().await;
    }

    if context.shares_sockets() {
        waiting.count().await;
        return Ok(());
    }
    // The socket must stay open to reply, but a successor that shares the port should get every new
    // query. A connected socket hears only from its peer, and can still send to anyone.
    socket.connect(socket.local_addr()?).await?;
    let queue = std::net::UdpSocket::from(SockRef::from(&socket).try_clone()?);
    for (bytes, client) in iter::from_fn(|| datagram::read(|to| queue.recv_from(to)).ok()) {
        match waiting.len() < MAX_WAITING {
            true => waiting.push(server.serve(bytes, client)),
            false => server.serve_now(&bytes, client),
        }
    }
    waiting.count().await;
    Ok(())
}

#[derive(Clone, Copy)]
struct Server<'a> {
    resolver: &'a Resolver,
    context: &'a dyn PodContext,
    socket: &'a UdpSocket,
}

impl Server<'_> {
    async fn serve(self, bytes: Vec<u8>, client: SocketAddr) {
        if let Some(query) = Query::new(&bytes, Transport::Udp) {
            self.send(&self.resolver.resolve(self.context, &query).await, client);
        }
    }

    fn serve_now(self, bytes: &[u8], client: SocketAddr) {
        if let Some(query) = Query::new(bytes, Transport::Udp) {
            self.send(&self.resolver.resolve_now(self.context, &query), client);
        }
    }

    /// A reply that cannot be sent at once is lost, as any datagram may be.
    fn send(self, reply: &[u8], client: SocketAddr) {
        let _ = SockRef::from(self.socket).send_to(reply, &client.into());
    }
}
