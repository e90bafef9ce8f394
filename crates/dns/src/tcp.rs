//! Serving queries over TCP.

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::message::{Query, Transport};
use crate::{PodContext, Resolver, framing};

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 64;
/// How long a client has to send a whole query, or to take a reply.
const IDLE: Duration = Duration::from_secs(10);
/// How long a connection may still begin queries once the server stops. One that has only just
/// been accepted has not sent its first.
const GRACE: Duration = Duration::from_millis(500);
/// The pause after running out of descriptors, when the listener stays readable.
const PAUSE: Duration = Duration::from_millis(100);

/// Serves until `stop` is cancelled, then finishes the queries in hand.
///
/// Dropping the future closes every socket at once.
pub async fn serve_tcp(
    resolver: Arc<Resolver>,
    context: Rc<dyn PodContext>,
    listener: std::net::TcpListener,
    stop: CancellationToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let serve = |stream| converse(&resolver, &*context, stream, &stop);
    let accept = async || loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => debug!(target: "dns", %error, "cannot accept a connection"),
        }
        sleep(PAUSE).await;
    };
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(_) = connections.next() => {}
            stream = accept(), if connections.len() < MAX_CONNECTIONS => {
                connections.push(serve(stream));
            }
        }
    }

    // Closing a listener resets the connections that wait in its queue.
    let listener = listener.into_std()?;
    for (stream, _) in (0..MAX_CONNECTIONS).map_while(|_| listener.accept().ok()) {
        stream.set_nonblocking(true)?;
        connections.push(serve(TcpStream::from_std(stream)?));
    }
    drop(listener);
    connections.count().await;
    Ok(())
}

/// Answers a connection's queries in order.
async fn converse(
    resolver: &Resolver,
    context: &dyn PodContext,
    mut stream: TcpStream,
    stop: &CancellationToken,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stopped = pin!(async {
        stop.cancelled().await;
        sleep(GRACE).await;
    });
    loop {
        let bytes = tokio::select! {
            biased;
            () = &mut stopped => return Ok(()),
            bytes = timeout(IDLE, framing::read(&mut stream)) => bytes??,
        };
        let query = Query::new(&bytes, Transport::Tcp).ok_or(io::ErrorKind::InvalidData)?;
        let reply = resolver.resolve(context, &query).await;
        timeout(IDLE, framing::write(&mut stream, &reply)).await??;
    }
}
