//! The scripts as TCP connections.

use std::io;
use std::net::SocketAddr;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{ChurnPeriod, Script, pace, script};
use crate::harness::DEADLINE;

async fn write(mut to: WriteHalf<'_>, part: &Script) -> io::Result<()> {
    let (mut rng, mut left) = (
        Xoshiro256PlusPlus::seed_from_u64(part.seed),
        &part.bytes[..],
    );
    while !left.is_empty() {
        let len = pace(&mut rng).await.min(left.len());
        to.write_all(left.split_off(..len).unwrap()).await?;
    }
    match part.resets {
        true => Err(io::ErrorKind::Interrupted.into()),
        false => to.shutdown().await,
    }
}

async fn read(mut from: ReadHalf<'_>, sender: &Script) -> io::Result<()> {
    let (mut rng, mut count) = (Xoshiro256PlusPlus::seed_from_u64(!sender.seed), 0);
    loop {
        let mut piece = vec![0; pace(&mut rng).await];
        match from.read(&mut piece).await? {
            0 => break,
            len => count = sender.check(count, &piece[..len]),
        }
    }
    sender.check_end(count);
    Ok(())
}

async fn play(mut stream: TcpStream, seed: u64, end: usize) {
    let parts = script(seed);
    let (ours, theirs) = (&parts[end], &parts[1 - end]);
    let (from, to) = stream.split();
    let both = ours.play(read(from, theirs), write(to, ours));
    if let Err(error) = timeout(DEADLINE, both)
        .await
        .unwrap_or_else(|_| panic!("flow {seed} hung"))
    {
        assert!(ours.resets || theirs.resets, "flow {seed} failed: {error}");
        stream.set_zero_linger().unwrap();
    }
}

pub(super) async fn drive(
    application: TcpListener,
    listeners: [SocketAddr; 2],
    period: ChurnPeriod<'_>,
) {
    let (started, mut far_ends) = mpsc::unbounded_channel();
    spawn_local(async move {
        while let Ok((mut stream, _)) = application.accept().await {
            drop(started.send(spawn_local(async move {
                let mut name = [0; 9];
                // A CONNECT that is slow to be answered after a GOAWAY is given up and sent again.
                if let Err(error) = stream.read_exact(&mut name[..1]).await {
                    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
                    return false;
                }
                stream.read_exact(&mut name[1..]).await.unwrap();
                stream.write_all(b"\0").await.unwrap();
                let [_, seed @ ..] = name;
                play(stream, u64::from_be_bytes(seed), 1).await;
                true
            })));
        }
    });

    let played = period.play(async |seed| {
        let mut stream = TcpStream::connect(listeners[seed as usize % 2])
            .await
            .unwrap();
        stream.set_nodelay(true).unwrap();
        // The zero keeps an inspected port from taking this for HTTP.
        stream
            .write_all(&[&[0], &seed.to_be_bytes()[..]].concat())
            .await
            .unwrap();
        // The application's first byte may be overtaken by its reset.
        match stream.read_u8().await {
            Ok(_) => play(stream, seed, 0).await,
            Err(error) => assert!(script(seed)[1].resets, "flow {seed} failed: {error}"),
        }
    });
    for _ in 0..played.await {
        while !far_ends.recv().await.unwrap().await.unwrap() {}
    }
}
