//! The kinds of call that the client makes. Each checks every byte of its answer.

use std::collections::VecDeque;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::pattern;

pub(crate) async fn connect(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub(crate) async fn echo(stream: &mut TcpStream, length: usize) -> Result<()> {
    let (sent, mut received) = (
        pattern(length, rand::random::<u32>().into()),
        vec![0; length],
    );
    let (mut from, mut to) = stream.split();
    tokio::try_join!(to.write_all(&sent), from.read_exact(&mut received))?;
    ensure!(received == sent, "the echo differs");
    Ok(())
}

/// Half-closes, and expects the server to close in turn.
pub(crate) async fn close(mut stream: TcpStream) -> Result<()> {
    stream.shutdown().await?;
    ensure!(
        stream.read(&mut [0]).await? == 0,
        "bytes came after the echo"
    );
    Ok(())
}

/// A connection from its start to its end.
pub(crate) async fn visit(address: SocketAddr, length: usize) -> Result<()> {
    let mut stream = connect(address).await?;
    echo(&mut stream, length).await?;
    close(stream).await
}

/// Open connections to the echo server, oldest first.
#[derive(Default)]
pub(crate) struct IdleConnections(pub(crate) VecDeque<TcpStream>);

impl IdleConnections {
    /// Opens or closes connections until there are `count`.
    pub(crate) async fn resize(&mut self, address: SocketAddr, count: usize) -> Result<()> {
        while self.0.len() > count {
            close(self.0.pop_back().unwrap()).await?;
        }
        let open = async |_| {
            let mut stream = connect(address).await?;
            echo(&mut stream, 64).await.map(|()| stream)
        };
        let opened = stream::iter(self.0.len()..count)
            .map(open)
            .buffer_unordered(32);
        self.0.extend(opened.try_collect::<Vec<_>>().await?);
        Ok(())
    }
}

/// One HTTP connection.
pub(crate) enum Http {
    One(http1::SendRequest<Full<Bytes>>),
    Two(http2::SendRequest<Full<Bytes>>),
}

impl Http {
    pub(crate) async fn connect(address: SocketAddr, is_http2: bool) -> Result<Self> {
        let io = TokioIo::new(connect(address).await?);
        if is_http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            return Ok(Self::Two(sender));
        }
        let (sender, connection) = http1::handshake(io).await?;
        tokio::spawn(connection);
        Ok(Self::One(sender))
    }

    pub(crate) async fn echo(&mut self, length: usize) -> Result<()> {
        let sent = Bytes::from(pattern(length, rand::random::<u32>().into()));
        let (status, body) = self.post("/echo", sent.clone()).await?;
        ensure!(
            status == 200 && body == sent,
            "{status}, or the echo differs"
        );
        Ok(())
    }

    pub(crate) async fn expect_denial(&mut self) -> Result<()> {
        let (status, _) = self.post("/admin", Bytes::new()).await?;
        ensure!(status == 403, "a denied path gave {status}");
        Ok(())
    }

    async fn post(&mut self, path: &str, body: Bytes) -> Result<(StatusCode, Bytes)> {
        let request = Request::post(format!("http://store{path}")).header("host", "store");
        let request = request.body(Full::new(body))?;
        let response: Response<Incoming> = match self {
            Self::One(sender) => {
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Self::Two(sender) => sender.send_request(request).await?,
        };
        Ok((response.status(), response.collect().await?.to_bytes()))
    }
}
