//! The same scripts as HTTP/2 streams, many to a connection, on an inspected port.

use std::future::poll_fn;
use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::future::join_all;
use h2::{Reason, RecvStream, SendStream};
use http::{Request, Response};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{ChurnPeriod, Script, pace, script};
use crate::harness::DEADLINE;

/// So that the two ends' own h2 never takes the scripts' small frames for an attack.
const CONNECTION_WINDOW: u32 = 1 << 30;

async fn write(to: &mut SendStream<Bytes>, part: &Script) -> Result<(), h2::Error> {
    let (mut rng, mut left) = (
        Xoshiro256PlusPlus::seed_from_u64(part.seed),
        Bytes::from(part.bytes.clone()),
    );
    while !left.is_empty() {
        let len = pace(&mut rng).await.min(left.len());
        to.reserve_capacity(len);
        while to.capacity() == 0 {
            poll_fn(|cx| to.poll_capacity(cx))
                .await
                .ok_or(Reason::CANCEL)??;
        }
        to.send_data(left.split_to(len.min(to.capacity())), false)?;
    }
    match part.resets {
        true => Err(Reason::CANCEL.into()),
        false => to.send_data(Bytes::new(), true),
    }
}

async fn read(mut from: RecvStream, sender: &Script) -> Result<(), h2::Error> {
    let (mut rng, mut count) = (Xoshiro256PlusPlus::seed_from_u64(!sender.seed), 0);
    while let Some(piece) = from.data().await.transpose()? {
        count = sender.check(count, &piece);
        pace(&mut rng).await;
        from.flow_control().release_capacity(piece.len())?;
    }
    sender.check_end(count);
    Ok(())
}

async fn play(from: RecvStream, mut to: SendStream<Bytes>, seed: u64, end: usize) {
    let parts = script(seed);
    let (ours, theirs) = (&parts[end], &parts[1 - end]);
    let both = ours.play(read(from, theirs), write(&mut to, ours));
    if let Err(error) = timeout(DEADLINE, both)
        .await
        .unwrap_or_else(|_| panic!("flow {seed} hung"))
    {
        assert!(ours.resets || theirs.resets, "flow {seed} failed: {error}");
        to.send_reset(Reason::CANCEL);
    }
}

pub(super) async fn drive(
    application: TcpListener,
    listeners: [SocketAddr; 2],
    period: ChurnPeriod<'_>,
) {
    let (started, mut far_ends) = mpsc::unbounded_channel();
    spawn_local(async move {
        while let Ok((stream, _)) = application.accept().await {
            stream.set_nodelay(true).unwrap();
            let (started, mut builder) = (started.clone(), h2::server::Builder::new());
            let handshake = builder
                .initial_connection_window_size(CONNECTION_WINDOW)
                .handshake(stream);
            spawn_local(async move {
                let mut connection = handshake.await.unwrap();
                while let Some(Ok((request, mut respond))) = connection.accept().await {
                    let seed = request.uri().path()[1..].parse().unwrap();
                    let to = respond.send_response(Response::new(()), false).unwrap();
                    drop(started.send(spawn_local(play(request.into_body(), to, seed, 1))));
                }
            });
        }
    });

    let senders = join_all(listeners.map(async |door| {
        let (stream, mut builder) = (
            TcpStream::connect(door).await.unwrap(),
            h2::client::Builder::new(),
        );
        stream.set_nodelay(true).unwrap();
        let handshake = builder
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream);
        let (sender, connection) = handshake.await.unwrap();
        spawn_local(connection);
        sender
    }))
    .await;
    let played = period.play(async |seed| {
        let mut sender = senders[seed as usize % 2].clone().ready().await.unwrap();
        let request = Request::post(format!("http://app/{seed}"))
            .body(())
            .unwrap();
        let (response, to) = sender.send_request(request, false).unwrap();
        match response.await {
            Ok(response) => {
                assert_eq!(response.status(), 200);
                play(response.into_body(), to, seed, 0).await;
            }
            // The application's reset may overtake its head.
            Err(error) => assert!(script(seed)[1].resets, "flow {seed} failed: {error}"),
        }
    });
    for _ in 0..played.await {
        far_ends.recv().await.unwrap().await.unwrap();
    }
}
