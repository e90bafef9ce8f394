//! `nc`: standard input to a TCP or UDP peer, and its replies to standard error, as in Fortio.

use std::io::{self, Write};
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UdpSocket, lookup_host};

use crate::cli::{Fatal, Flags};
use crate::server;

/// UDP has no end of stream, so replies are awaited for this long after the input ends.
const UDP_LINGER: Duration = Duration::from_millis(400);
/// The most that Fortio's UDP echo returns.
const DATAGRAM: usize = 2048;

pub(crate) fn nc(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    if !matches!(args.len(), 1 | 2) {
        return Err(Fatal::usage("give host:port, or udp://host:port"));
    }
    let target = args.join(":");
    let address = target.trim_end_matches('/');
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start")?;
    let outcome = match address.strip_prefix("udp://") {
        Some(address) => runtime.block_on(udp(address)),
        None => runtime.block_on(tcp(
            address.trim_start_matches("tcp://"),
            flags.tools.nc_dont_stop_on_eof,
        )),
    };
    // A read of standard input may still be waiting, and cannot be cancelled.
    runtime.shutdown_background();
    Ok(outcome.with_context(|| format!("cannot talk to {target}"))?)
}

async fn tcp(address: &str, finish_input: bool) -> io::Result<()> {
    let (mut from_peer, mut to_peer) = server::connect(address).await?.into_split();
    let mut send = pin!(async {
        tokio::io::copy(&mut tokio::io::stdin(), &mut to_peer).await?;
        to_peer.shutdown().await
    });
    let mut receive = pin!(async {
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from_peer.read(&mut buffer).await? {
            io::stderr().write_all(&buffer[..length])?;
        }
        Ok(())
    });
    tokio::select! {
        sent = &mut send => receive.await.and(sent),
        received = &mut receive => if finish_input { received.and(send.await) } else { received },
    }
}

async fn udp(address: &str) -> io::Result<()> {
    let peer = lookup_host(address)
        .await?
        .min_by_key(|peer| peer.is_ipv6())
        .ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind(if peer.is_ipv6() {
        "[::]:0"
    } else {
        "0.0.0.0:0"
    })
    .await?;
    socket.connect(peer).await?;
    let send = async {
        let (mut input, mut buffer) = (tokio::io::stdin(), [0; DATAGRAM]);
        while let length @ 1.. = input.read(&mut buffer).await? {
            socket.send(&buffer[..length]).await?;
        }
        tokio::time::sleep(UDP_LINGER).await;
        // A refusal does not wake the reader.
        socket.take_error()?.map_or(Ok(()), Err)
    };
    let receive = async {
        let mut buffer = vec![0; usize::from(u16::MAX)];
        loop {
            let length = socket.recv(&mut buffer).await?;
            io::stderr().write_all(&buffer[..length])?;
        }
    };
    tokio::select! {
        outcome = send => outcome,
        outcome = receive => outcome,
    }
}
