//! Takes tunnels apart between turns, and rebuilds them from their state and their sockets alone.

use culvert_codec::{decode, encode};
use culvert_net::Io;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::state::SendState;

/// A tunnel as it travels.
struct Saved {
    state: Vec<u8>,
    secrets: Vec<u8>,
    socket: Box<dyn Io>,
    stream_sockets: Vec<(StreamId, Box<dyn Io>)>,
}

fn relayed(tunnel: &Tunnel) -> Vec<StreamId> {
    let streams = tunnel.streams.values().filter(|it| it.socket.is_some());
    let mut ids = Vec::from_iter(streams.map(|it| it.id));
    ids.sort_unstable();
    ids
}

fn save(mut tunnel: Tunnel, now: Instant) -> Saved {
    let ids = relayed(&tunnel);
    let (state, transport) = tunnel.freeze(&ids, false).unwrap();
    let transport = transport.unwrap();
    let mut take = |id| (id, tunnel.streams.remove(&id).unwrap().socket.unwrap());
    Saved {
        state: encode(&state, now).to_vec(),
        secrets: encode(&transport.records, now).to_vec(),
        socket: transport.socket,
        stream_sockets: ids.into_iter().map(&mut take).collect(),
    }
}

/// `None` if the state is refused.
fn restore(saved: Saved, now: Instant) -> Option<Tunnel> {
    let transport = Some((decode(&saved.secrets, now).ok()?, saved.socket));
    let state = decode(&saved.state, now).ok()?;
    let mut tunnel = Tunnel::restore(state, transport, Arc::default(), now).unwrap();
    for (id, socket) in saved.stream_sockets {
        tunnel.streams.get_mut(&id)?.attach(socket);
    }
    Some(tunnel)
}

/// Rebuilds a tunnel under new settings, and checks that the charge for its memory moves with it.
fn rebuild(tunnel: Tunnel, now: Instant) -> Tunnel {
    // Streams that have ended stay behind, so they must have ended well.
    for stream in tunnel.streams.values().filter(|it| it.socket.is_none()) {
        assert!(matches!(
            stream.state.stage,
            crate::state::Stage::Closed(Ok(()))
        ));
    }
    let memory = tunnel.settings.limits.memory.clone();
    let held = memory.held();
    let saved = save(tunnel, now);
    assert_eq!((memory.held(), Arc::strong_count(&memory)), (0, 1));
    let tunnel = restore(saved, now).unwrap();
    let now_held = tunnel.settings.limits.memory.held();
    assert!(now_held <= held && (now_held > 0) == (held > 0));
    tunnel
}

impl Pair {
    fn rebuilt(self) -> Self {
        Self {
            client: rebuild(self.client, self.now),
            server: rebuild(self.server, self.now),
            now: self.now,
        }
    }
}

/// One direction of a stream.
struct Transfer {
    bytes: Vec<u8>,
    sent: usize,
    received: Vec<u8>,
    has_ended: bool,
}

impl Transfer {
    fn new(len: usize, rng: &mut impl Rng) -> Self {
        let mut bytes = vec![0; len];
        rng.fill_bytes(&mut bytes);
        Self {
            bytes,
            sent: 0,
            received: Vec::new(),
            has_ended: false,
        }
    }

    /// Writes all that it can, and reads up to `most` bytes.
    fn step(&mut self, from: &mut Pipe, to: &mut Pipe, most: usize) {
        match &self.bytes[self.sent..] {
            [] => shut_down(from),
            rest => self.sent += write(from, rest),
        }
        self.has_ended = read(to, most, &mut self.received);
    }
}

#[test]
fn streams_stay_whole_when_a_tunnel_is_rebuilt_after_every_turn() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(9113);
    let mut pair = Pair::new(|| Settings {
        records_per_key: 16,
        ..Settings::default()
    });
    let mut streams = [
        (0, 1),
        (1000, 900_000),
        (2_000_000, 70_000),
        (900_000, 900_000),
    ]
    .map(|(up, down)| {
        (
            pair.open(),
            [up, down].map(|len| Transfer::new(len, &mut rng)),
        )
    });

    // A partial record, a partial frame, unsent records, a grown window, a write buffer, no credit.
    let mut was_saved_with = [false; 6];
    for turn in 0.. {
        assert!(turn < 10_000, "the transfer is stuck");
        if (streams.iter().flat_map(|(_, both)| both)).all(|it| it.has_ended) {
            break;
        }
        for (apps, [up, down]) in &mut streams {
            // Readers start slowly, so that the windows fill.
            let most = if turn < 100 { 100 } else { 40_000 };
            up.step(
                &mut apps.client,
                &mut apps.server,
                rng.random_range(1..most),
            );
            down.step(
                &mut apps.server,
                &mut apps.client,
                rng.random_range(1..most),
            );
        }
        pair.now += Duration::from_millis(1);
        pair.turn(BOTH[rng.random_range(0..2)]);

        let (tunnel, streams) = (&pair.server.state, &pair.server.streams);
        let transport = &pair.server.transport.as_ref().unwrap().state;
        let has = [
            !transport.unread.is_empty(),
            tunnel.h2.announced() > 0,
            !transport.unsent.is_empty(),
            tunnel.h2.window_growth() > 0,
            streams.values().any(|it| !it.state.buffer.is_empty()),
            streams
                .values()
                .any(|it| it.state.send == SendState::Blocked),
        ];
        was_saved_with = std::array::from_fn(|i| was_saved_with[i] || has[i]);
        // A tunnel that has just been rebuilt sends only small frames.
        pair.server = rebuild(pair.server, pair.now);
        if turn % 64 == 0 {
            pair.client = rebuild(pair.client, pair.now);
        }
    }
    assert_eq!(was_saved_with, [true; 6]);

    pair = pair.rebuilt();
    for (_, both) in &streams {
        assert!(both.iter().all(|it| it.received == it.bytes));
    }
    for tunnel in [&pair.client, &pair.server] {
        let memory = &tunnel.settings.limits.memory;
        assert_eq!((memory.held(), tunnel.streams.len()), (0, 0));
        assert!(memory.reserve(memory.quota().cap() / 2), "growth was kept");
    }
    pair.open();
}

#[test]
fn timers_run_on_across_a_rebuild() {
    let mut pair = Pair::new(Settings::default);
    let _apps = pair.open();
    pair.wait(605, &[Role::Client]);
    pair = pair.rebuilt();
    pair.wait(4, &[Role::Client]);
    assert!(error(&pair.client).is_none());
    pair.wait(1, &[Role::Client]);
    assert!(matches!(
        error(&pair.client),
        Some(TunnelError::PingTimeout)
    ));
}

#[test]
fn a_tunnel_that_is_thawed_goes_on() {
    let mut pair = Pair::new(Settings::default);
    let (mut apps, mut received) = (pair.open(), Vec::new());
    for byte in 0..10 {
        write(&mut apps.client, &[byte]);
        for tunnel in [&mut pair.client, &mut pair.server] {
            let (_, transport) = tunnel.freeze(&[apps.id], false).unwrap();
            tunnel.thaw(transport);
        }
        pair.exchange();
        read(&mut apps.server, 10, &mut received);
    }
    assert_eq!(received, Vec::from_iter(0..10));
}

#[test]
fn a_stream_that_is_opening_holds_its_tunnel_back_until_it_is_reset() {
    let mut pair = Pair::new(Settings::default);
    let (mut apps, opening) = (pair.open(), pair.request().unwrap());
    pair.exchange();
    pair.server.requests.clear();
    assert!(pair.server.freeze(&[apps.id], false).is_none());

    let (saved, transport) = pair.server.freeze(&[apps.id], true).unwrap();
    assert_eq!(Vec::from_iter(saved.stream_ids()), [apps.id]);
    pair.server.thaw(transport);
    write(&mut apps.server, b"on");
    pair.exchange();
    let mut received = Vec::new();
    read(&mut apps.client, 10, &mut received);
    assert_eq!(received, b"on");
    assert!(matches!(
        outcome(&mut pair.client, opening),
        Poll::Ready(Err(StreamError::Reset(_)))
    ));
}

#[test]
fn a_damaged_state_is_refused_or_runs_without_a_panic() {
    let (mut rng, mut accepted) = (Xoshiro256PlusPlus::seed_from_u64(18), 0);
    let mut original = Pair::new(Settings::default);
    let mut apps = original.open();
    let now = original.now;
    write(&mut apps.client, &[1; 100]);
    original.exchange();
    let ends = [save(original.client, now), save(original.server, now)];
    for round in 0..300 {
        // Nothing here is secret, so the keys may be used again.
        let (near, far) = Pipe::pair();
        let (mut sockets, mut pipes) = ([near, far].into_iter(), Vec::new());
        let [mut client, mut server] = ends.each_ref().map(|end| {
            let (ours, theirs) = Pipe::pair();
            pipes.push(theirs);
            Saved {
                state: end.state.clone(),
                secrets: end.secrets.clone(),
                socket: Box::new(sockets.next().unwrap()),
                stream_sockets: vec![(apps.id, Box::new(ours))],
            }
        });
        let state = &mut [&mut client, &mut server][round % 2].state;
        let at = rng.random_range(0..state.len());
        let number: &[u8] = match rng.random_range(0..4) {
            0 => &[0xff, 0xff, 0xff, 0xff, 0x0f],
            1 => &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
            _ => &[rng.random_range(0..4)],
        };
        let end = (at..state.len()).find(|&it| state[it] < 0x80).unwrap_or(at);
        state.splice(at..=end, number.iter().copied());
        let (Some(client), Some(server)) = (restore(client, now), restore(server, now)) else {
            continue;
        };
        accepted += 1;
        let mut pair = Pair {
            client,
            server,
            now,
        };
        for seconds in [0, 0, 1, 30] {
            for pipe in &mut pipes {
                let _ = Pin::new(pipe).poll_write(&mut cx(), &[2; 300]);
            }
            pair.now += Duration::from_secs(seconds);
            pair.exchange();
        }
    }
    assert!((30..290).contains(&accepted), "{accepted}");
}
