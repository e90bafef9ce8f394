//! Passing a query to the upstream servers, over the transport that it came by.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use domain::base::iana::Rcode;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{Domain, Type};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::{sleep, timeout};

use crate::message::{Query, Transport};
use crate::{SocketFactory, datagram, framing};

/// By then the C library has asked again.
const DEADLINE: Duration = Duration::from_secs(5);
/// How long a server has to itself before the next is asked as well.
const HEAD_START: Duration = Duration::from_secs(1);

/// The first useful reply, as it was sent.
///
/// A server that cannot or will not answer is passed over, as the client would do if it had the
/// list. Its reply is given if no better one comes.
pub(crate) async fn ask(
    sockets: &dyn SocketFactory,
    servers: &[SocketAddr],
    query: &Query<'_>,
) -> io::Result<Vec<u8>> {
    let mut best = None;
    let race = async {
        let (mut untried, mut asking) = (servers.iter(), FuturesUnordered::new());
        loop {
            asking.extend(
                untried
                    .next()
                    .map(|&server| exchange(sockets, server, query)),
            );
            let outcome = tokio::select! {
                outcome = asking.next() => outcome,
                () = sleep(HEAD_START), if untried.len() > 0 => continue,
            };
            match outcome {
                None => return,
                Some(Ok((reply, code))) => {
                    best = Some(Ok(reply));
                    if ![Rcode::SERVFAIL, Rcode::REFUSED, Rcode::NOTIMP].contains(&code) {
                        return;
                    }
                }
                Some(Err(error)) => drop(best.get_or_insert(Err(error))),
            }
        }
    };
    let cause = match timeout(DEADLINE, race).await {
        Ok(()) => io::Error::other("there is no upstream server"),
        Err(_) => io::ErrorKind::TimedOut.into(),
    };
    best.unwrap_or(Err(cause))
}

/// A socket for each query gives each a random port, which is half of the guard against forgery.
async fn exchange(
    sockets: &dyn SocketFactory,
    server: SocketAddr,
    query: &Query<'_>,
) -> io::Result<(Vec<u8>, Rcode)> {
    let domain = Domain::for_address(server);
    match query.transport {
        Transport::Udp => {
            let socket = sockets.socket(domain, Type::DGRAM)?;
            socket.connect(&server.into())?;
            socket.send(query.bytes())?;
            let socket = UdpSocket::from_std(socket.into())?;
            loop {
                let (reply, _) = datagram::receive(&socket).await?;
                if let Some(code) = query.outcome(&reply) {
                    return Ok((reply, code));
                }
                // Or a flood of other datagrams would keep the thread, past any deadline.
                tokio::task::yield_now().await;
            }
        }
        Transport::Tcp => {
            let socket = TcpSocket::from_std_stream(sockets.socket(domain, Type::STREAM)?.into());
            let mut stream = socket.connect(server).await?;
            framing::write(&mut stream, query.bytes()).await?;
            let reply = framing::read(&mut stream).await?;
            let code = query.outcome(&reply);
            let code = code.ok_or_else(|| io::Error::other("the reply is to another query"))?;
            Ok((reply, code))
        }
    }
}
