//! Bytes, ends and resets, as the applications at the two ends see them.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use culvert_hbone::{ErrorCode, Settings, StreamError};
use culvert_net::{MemoryBudget, RelayLimits};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::task::{spawn_local, yield_now};
use tokio::time::timeout;

use crate::link::{reset, until, with_both_paths, with_every_pair};

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

async fn read_all(from: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).await.unwrap();
    bytes
}

/// Writes `bytes` in pieces of random sizes, and then ends the direction.
async fn write_in_pieces(to: &mut (impl AsyncWrite + Unpin), seed: u64, mut bytes: &[u8]) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    while !bytes.is_empty() {
        let most = 1 << rng.random_range(0..20);
        let (piece, rest) = bytes.split_at(rng.random_range(1..=most).min(bytes.len()));
        to.write_all(piece).await.unwrap();
        bytes = rest;
        yield_now().await;
    }
    to.shutdown().await.unwrap();
}

/// Sends `len` bytes each way at once, and checks them.
async fn exchange((mut client, mut server): (TcpStream, TcpStream), seed: u64, len: usize) {
    let (up, down) = (random_bytes(seed, len), random_bytes(!seed, len));
    let ((mut client_in, mut client_out), (mut server_in, mut server_out)) =
        (client.split(), server.split());
    let ((), (), got_up, got_down) = tokio::join!(
        write_in_pieces(&mut client_out, seed, &up),
        write_in_pieces(&mut server_out, !seed, &down),
        read_all(&mut server_in),
        read_all(&mut client_in),
    );
    assert!(got_up == up && got_down == down, "flow {seed} was changed");
}

pub(crate) async fn assert_echoes(client: &mut TcpStream, server: &mut TcpStream) {
    client.write_u32(1).await.unwrap();
    assert_eq!(server.read_u32().await.unwrap(), 1);
    server.write_u32(2).await.unwrap();
    assert_eq!(client.read_u32().await.unwrap(), 2);
}

pub(crate) async fn assert_is_reset(mut application: TcpStream) {
    let result = application.read_to_end(&mut Vec::new()).await;
    assert_eq!(
        result.map_err(|error| error.kind()),
        Err(ErrorKind::ConnectionReset)
    );
}

/// Writes until nothing more is taken, and returns the bytes written. They count up from zero.
async fn write_until_stalled(to: &mut TcpStream) -> usize {
    let pattern: Vec<u8> = (0..=255).cycle().take(1 << 18).collect();
    let mut total = 0;
    while let Ok(Ok(len)) = timeout(
        Duration::from_millis(200),
        to.write(&pattern[total % 256..]),
    )
    .await
    {
        total += len;
        assert!(
            total < 64 << 20,
            "a reader that has stopped must hold back its writer"
        );
    }
    total
}

#[test]
fn many_flows_arrive_intact_across_key_updates() {
    with_every_pair(
        Settings {
            records_per_key: 3,
            ..Settings::default()
        },
        async |link| {
            let mut tasks = Vec::new();
            for (seed, len) in [0, 1, 16_375, 16_384, 16_385, 70_000, 262_144, 5_000_000]
                .into_iter()
                .enumerate()
            {
                tasks.push(spawn_local(exchange(link.flow().await, seed as u64, len)));
            }
            for task in tasks {
                task.await.unwrap();
            }
            assert_eq!(link.server.tunnels.borrow().len(), 1);
        },
    );
}

#[test]
fn the_smallest_windows_and_frames_work() {
    let settings = Settings {
        stream_window: 0,
        connection_window: 0,
        max_frame_size: 0,
        ..Settings::default()
    };
    with_every_pair(settings, async |link| {
        let (first, second) = (link.flow().await, link.flow().await);
        tokio::join!(
            exchange(first, 1, 1_000_000),
            exchange(second, 2, 1_000_000)
        );
    });
}

#[test]
fn either_side_can_speak_first_and_close_first() {
    with_every_pair(Settings::default(), async |link| {
        for server_first in [true, false] {
            let (client, server) = link.flow().await;
            let (mut first, mut second) = if server_first {
                (server, client)
            } else {
                (client, server)
            };
            write_in_pieces(&mut first, 0, b"question").await;
            assert_eq!(read_all(&mut second).await, b"question");
            write_in_pieces(&mut second, 0, b"answer").await;
            assert_eq!(read_all(&mut first).await, b"answer");
        }
    });
}

#[test]
fn a_reset_arrives_as_a_reset_and_spares_the_tunnel() {
    with_every_pair(Settings::default(), async |link| {
        let (mut client, mut server) = link.flow().await;
        for server_resets in [true, false] {
            let (client, server) = link.flow().await;
            let (mut cut, mut other) = if server_resets {
                (server, client)
            } else {
                (client, server)
            };
            assert_echoes(&mut cut, &mut other).await;
            reset(cut);
            assert_is_reset(other).await;
        }
        assert_echoes(&mut client, &mut server).await;
    });
}

#[test]
fn a_rejection_gives_its_status_and_spares_the_tunnel() {
    with_every_pair(Settings::default(), async |link| {
        assert_eq!(
            link.open("denied:1").await.unwrap_err(),
            "the peer answered 401 Unauthorized; its log says why"
        );
        exchange(link.flow().await, 0, 100).await;
        assert_eq!(link.server.tunnels.borrow().len(), 1);
    });
}

#[test]
fn stalled_flows_hold_back_their_writers_and_no_one_else() {
    // With the smallest connection window, one stalled flow would be enough to use it up.
    let settings = Settings {
        connection_window: 0,
        stream_window: 1 << 20,
        ..Settings::default()
    };
    with_every_pair(settings.clone(), async |link| {
        let (mut client, mut server) = link.flow().await;
        let (up, down) = tokio::join!(
            write_until_stalled(&mut client),
            write_until_stalled(&mut server)
        );
        assert!(settings.limits.memory.held() <= 2 * ((1 << 20) + (64 << 10)));

        exchange(link.flow().await, 0, 300_000).await;

        for (application, len) in [(&mut server, up), (&mut client, down)] {
            let mut bytes = vec![0; len];
            application.read_exact(&mut bytes).await.unwrap();
            assert!(
                bytes
                    .chunks(256)
                    .all(|chunk| chunk == &bytes[..chunk.len()])
            );
        }
        assert_eq!(settings.limits.memory.held(), 0);
    });
}

#[test]
fn a_reset_with_every_buffer_full_frees_both_sides() {
    with_both_paths(Settings::default, async |link| {
        for writer_resets in [true, false] {
            let (mut writer, reader) = link.flow().await;
            write_until_stalled(&mut writer).await;
            let (cut, other) = if writer_resets {
                (writer, reader)
            } else {
                (reader, writer)
            };
            reset(cut);

            until(|| !link.server.outcomes.borrow().is_empty()).await;
            assert!(link.server.outcomes.take()[0].is_err());
            assert_is_reset(other).await;
            assert_eq!(link.settings.limits.memory.held(), 0);
        }
    });
}

#[test]
fn an_early_answer_is_not_lost_to_the_reset_that_follows_it() {
    with_both_paths(Settings::default, async |link| {
        let (mut client, mut server) = link.flow().await;
        write_until_stalled(&mut client).await;
        // Closing with unread data is a reset.
        server.write_all(b"too large").await.unwrap();
        drop(server);

        let mut answer = Vec::new();
        let end = client.read_to_end(&mut answer).await;
        assert_eq!(answer, b"too large");
        assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn past_the_memory_ceiling_the_stalled_flow_is_shed() {
    let settings = || Settings {
        limits: Arc::new(RelayLimits {
            memory: MemoryBudget::new(300_000),
            ..RelayLimits::default()
        }),
        ..Settings::default()
    };
    with_both_paths(settings, async |link| {
        let (mut client, mut server) = link.flow().await;
        let mut stalled = Vec::new();
        let is_shed = |outcome: &Result<_, _>| matches!(outcome, Err(StreamError::Shed));
        while !link.server.outcomes.borrow().iter().any(is_shed) {
            let (mut writer, reader) = link.flow().await;
            write_until_stalled(&mut writer).await;
            stalled.push((writer, reader));
        }

        // A CONNECT that met the paused tunnel was cancelled, and sent again on another.
        for outcome in link.server.outcomes.take() {
            assert!(matches!(
                outcome,
                Err(StreamError::Shed | StreamError::Reset(ErrorCode::CANCEL))
            ));
        }
        assert!(link.settings.limits.memory.held() <= 300_000);
        assert_echoes(&mut client, &mut server).await;
    });
}

#[test]
fn a_silent_half_closed_flow_is_reaped() {
    let settings = || Settings {
        limits: Arc::new(RelayLimits {
            half_closed_timeout: Duration::from_secs(1),
            ..RelayLimits::default()
        }),
        ..Settings::default()
    };
    with_both_paths(settings, async |link| {
        let (mut idle_client, mut idle_server) = link.flow().await;
        let (mut client, _server) = link.flow().await;
        client.shutdown().await.unwrap();

        assert_is_reset(client).await;
        assert_echoes(&mut idle_client, &mut idle_server).await;
    });
}

#[test]
fn urgent_data_in_a_large_transfer_neither_stalls_nor_ends_it() {
    with_both_paths(Settings::default, async |link| {
        let (mut client, mut server) = link.flow().await;
        let half = random_bytes(1, 1 << 20);
        let write = async {
            client.write_all(&half).await.unwrap();
            let send = || socket2::SockRef::from(&client).send_out_of_band(b"!");
            client.async_io(Interest::WRITABLE, send).await.unwrap();
            client.write_all(&half).await.unwrap();
            client.shutdown().await.unwrap();
        };
        let ((), got) = tokio::join!(write, read_all(&mut server));
        assert!(got == half.repeat(2));
    });
}
