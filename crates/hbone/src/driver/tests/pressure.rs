//! Readers that are slow or have stopped, under a low ceiling.

use std::io;

use culvert_net::{Io, Limit, MemoryBudget, RelayLimits};

use super::*;

const MIB: usize = 1 << 20;

/// A pair, and the server's limits.
fn with_ceiling(ceiling: usize) -> (Pair, Arc<RelayLimits>) {
    let pair = Pair::new(|| Settings {
        limits: Arc::new(RelayLimits {
            memory: MemoryBudget::new(ceiling),
            ..RelayLimits::default()
        }),
        ..Settings::default()
    });
    let limits = pair.server.settings.limits.clone();
    (pair, limits)
}

impl Pair {
    /// Uploads on every stream until none takes more.
    fn upload(&mut self, streams: &mut [Apps]) {
        let offer = |apps: &mut Apps| match apps.client.take_error() {
            None => write(&mut apps.client, &[7; 1 << 16]),
            Some(_) => 0,
        };
        while streams.iter_mut().map(offer).sum::<usize>() > 0 {
            self.now += Duration::from_micros(1);
            for _ in 0..streams.len() {
                self.exchange();
            }
        }
    }
}

#[test]
fn slow_readers_get_smaller_windows_and_none_is_reset() {
    // Their first windows are twice the ceiling.
    let (mut pair, limits) = with_ceiling(4 * MIB);
    let mut streams = Vec::from_iter((0..32).map(|_| pair.open()));
    for _ in 0..40 {
        pair.upload(&mut streams);
        assert!(!limits.memory.is_exceeded());
        for apps in &mut streams {
            let mut got = Vec::new();
            read(&mut apps.server, 16 * 1024, &mut got);
            assert!(!got.is_empty());
        }
        pair.exchange();
        pair.wait(1, BOTH);
    }
    assert_eq!(limits.hits.count(Limit::BufferedBytes), 0);
    assert!(!limits.memory.is_tight());
}

#[test]
fn new_streams_start_small_under_pressure_and_windows_recover_after_it() {
    let (mut pair, limits) = with_ceiling(64 * MIB);
    let credit_of_new_stream = |pair: &mut Pair| {
        let id = pair.open().id;
        pair.client.state.h2.credit(id) / 1024
    };
    for expected in [256, 64, 16] {
        assert_eq!(credit_of_new_stream(&mut pair), expected);
        limits.memory.hold(17 * MIB);
    }
    limits.memory.release(51 * MIB);
    for expected in [16, 64, 256] {
        assert_eq!(credit_of_new_stream(&mut pair), expected);
        pair.wait(1, BOTH);
    }
}

/// A socket with a large buffer that is full. Its reader's progress is the pipe's.
struct SeldomWritable(Pipe);

impl Io for SeldomWritable {
    fn reset_on_drop(&mut self) {}

    fn close_on_drop(&mut self) {}

    fn delivered(&self) -> Option<u64> {
        self.0.delivered()
    }
}

impl AsyncRead for SeldomWritable {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Pending
    }
}

impl AsyncWrite for SeldomWritable {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Pending
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Pending
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Pending
    }
}

#[test]
fn a_reader_is_reset_only_a_minute_after_its_last_byte() {
    let (mut pair, limits) = with_ceiling(64 * MIB);
    let mut streams = [pair.open()];
    let (id, (mut ours, mut reader)) = (streams[0].id, Pipe::pair());
    write(&mut ours, &[7; 1000]);
    pair.server.streams.get_mut(&id).unwrap().socket = Some(Box::new(SeldomWritable(ours)));
    pair.upload(&mut streams);
    limits.memory.hold(54 * MIB);
    for _ in 0..10 {
        read(&mut reader, 1, &mut Vec::new());
        pair.wait(60, BOTH);
        assert!(outcome(&mut pair.server, id).is_pending());
    }
    pair.wait(2, BOTH);
    let outcome = outcome(&mut pair.server, id);
    assert!(matches!(outcome, Poll::Ready(Err(StreamError::Shed))));
}

#[test]
fn when_memory_is_full_the_peer_waits_until_those_that_have_stopped_are_reset() {
    let (mut pair, limits) = with_ceiling(64 * MIB);
    let (mut streams, mut other) = ([pair.open(), pair.open()], pair.open());
    pair.upload(&mut streams);
    // Freeing one stream's buffer is enough.
    limits
        .memory
        .hold(64 * MIB * 9 / 10 - limits.memory.held() + 100_000);
    write(&mut other.client, b"waits");

    let mut got = Vec::new();
    for _ in 0..5 {
        read(&mut streams[0].server, 1, &mut Vec::new());
        pair.exchange();
        pair.wait(1, BOTH);
        read(&mut other.server, 100, &mut got);
        assert_eq!(got, b"");
    }
    pair.wait(2, BOTH);
    read(&mut other.server, 100, &mut got);
    assert_eq!(got, b"waits");
    let is_open = streams.map(|apps| outcome(&mut pair.server, apps.id).is_pending());
    assert_eq!(is_open, [true, false]);
}

#[test]
fn the_ceiling_holds_against_readers_that_never_read() {
    // Even their smallest windows are more than the ceiling.
    let (mut pair, limits) = with_ceiling(MIB);
    let mut streams = Vec::from_iter((0..80).map(|_| pair.open()));
    for _ in 0..30 {
        pair.upload(&mut streams);
        pair.wait(1, BOTH);
        assert!(!limits.memory.is_exceeded());
    }
    assert!(limits.hits.count(Limit::BufferedBytes) > 0 && !limits.memory.is_full());
    pair.open();
}
