//! The servers below HTTP: TCP and UDP echo, discard, and the TCP proxy of `-P`.

use std::io;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::net::{Port, Stream};

/// An echo's buffer starts small, for the many connections that carry small messages, and doubles
/// while reads fill it, for the few that carry bulk.
const FIRST_BUFFER: usize = 2 << 10;
const LARGEST_BUFFER: usize = 256 << 10;
const RELAY_BUFFER: usize = 32 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn echo_tcp(stream: Stream) {
    read_to_end(stream, true).await;
}

pub(super) async fn discard(stream: Stream) {
    read_to_end(stream, false).await;
}

async fn read_to_end(mut stream: Stream, echo: bool) {
    let mut buffer = vec![0; FIRST_BUFFER];
    while let Ok(length @ 1..) = stream.read(&mut buffer).await {
        if echo && stream.write_all(&buffer[..length]).await.is_err() {
            return;
        }
        if length == buffer.len() && length < LARGEST_BUFFER {
            buffer.resize(length * 2, 0);
        }
    }
}

pub(super) async fn echo_udp(socket: UdpSocket) {
    let mut buffer = vec![0; usize::from(u16::MAX)];
    loop {
        let echoed = match socket.recv_from(&mut buffer).await {
            Ok((length, peer)) => socket.send_to(&buffer[..length], peer).await,
            Err(error) => Err(error),
        };
        if let Err(error) = echoed {
            log!(Verbose, "A datagram was not echoed: {error}");
        }
    }
}

/// The value of `-P`.
#[derive(Clone, Debug)]
pub(super) struct TcpProxy {
    pub(super) port: Port,
    destination: Arc<str>,
}

impl FromStr for TcpProxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str =
            "give a port and a destination in one argument, as in -P \"8888 localhost:8080\"";
        let [port, destination] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(USAGE);
        };
        let destination = destination
            .trim_start_matches("tcp://")
            .trim_end_matches('/');
        match destination.parse() {
            Ok(Port::Host(..)) => Ok(Self {
                port: port.parse()?,
                destination: destination.into(),
            }),
            _ => Err(USAGE),
        }
    }
}

impl TcpProxy {
    pub(super) async fn relay(self, mut client: Stream) {
        let mut server = match connect(&self.destination).await {
            Ok(server) => server,
            Err(error) => return log!(Warning, "-P cannot reach {}: {error}", self.destination),
        };
        let relay = tokio::io::copy_bidirectional_with_sizes(
            &mut client,
            &mut server,
            RELAY_BUFFER,
            RELAY_BUFFER,
        );
        if let Err(error) = relay.await {
            log!(
                Verbose,
                "Relay from {} to {} failed: {error}",
                client.peer,
                self.destination
            );
        }
    }
}

/// Dials `host:port`, within a time limit.
pub(crate) async fn connect(destination: &str) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(destination)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}
