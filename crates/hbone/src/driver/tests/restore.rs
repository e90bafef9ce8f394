//! Takes tunnels apart between turns, and rebuilds them from their state and their sockets alone.

use culvert_net::Io;
use culvert_proto::tls::Records;
use foldhash::HashMap;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::driver::stream_relay::StreamRelay;
use crate::driver::transport::Transport;
use crate::state::{SendState, StreamState};

/// All the state of a tunnel.
struct Saved {
    tunnel: TunnelState,
    transport: TransportState,
    streams: Vec<(StreamId, StreamState)>,
}

/// Neither an `Rc` nor a socket is `Send`, so the state holds none.
const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<Saved>();
};

/// The sockets by stream. The tunnel's own is number zero.
type Sockets = HashMap<StreamId, Box<dyn Io>>;

/// Names every field of the driver, so that a new one must be saved or shown not to matter.
fn save(tunnel: Tunnel) -> (Saved, Sockets) {
    let Tunnel {
        state,
        transport,
        streams,
        requests,
        id: _,
        settings: _,
        memory: _,
        ready: _,
        woken: _,
    } = tunnel;
    assert!(requests.is_empty());
    let Transport {
        state: transport,
        socket,
    } = transport.unwrap();

    let mut sockets = Sockets::from_iter([(0, socket)]);
    let streams = streams.into_values().map(|stream| {
        let StreamRelay {
            id,
            state,
            socket,
            waker: _,
            owner: _,
        } = stream;
        sockets.extend(socket.map(|socket| (id, socket)));
        (id, state)
    });
    let saved = Saved {
        tunnel: state,
        transport,
        streams: streams.collect(),
    };
    (saved, sockets)
}

fn restore(mut saved: Saved, mut sockets: Sockets, settings: Arc<Settings>) -> Tunnel {
    let records = saved.transport.records.save().ok().unwrap();
    saved.transport.records = Records::restore(records).unwrap();
    let (unsent, growth) = (
        saved.transport.unsent.size(),
        saved.tunnel.h2.window_growth(),
    );

    let socket = sockets.remove(&0).unwrap();
    let mut tunnel = Tunnel::new(saved.tunnel, saved.transport, socket, settings);
    tunnel.memory.hold(unsent);
    assert!(tunnel.memory.reserve(growth));
    for (id, state) in saved.streams {
        tunnel.memory.hold(state.buffer.size());
        tunnel.add_stream(id, state);
        let stream = tunnel.streams.get_mut(&id).unwrap();
        stream.socket = sockets.remove(&id);
        // The socket knows only the old driver's waker.
        stream.waker.wake_by_ref();
    }
    tunnel
}

/// Rebuilds a tunnel under new settings, and checks that the charge for its memory moves with it.
fn rebuild(tunnel: Tunnel) -> Tunnel {
    let memory = tunnel.settings.limits.memory.clone();
    let held = memory.held();
    let (saved, sockets) = save(tunnel);
    assert_eq!((memory.held(), Arc::strong_count(&memory)), (0, 1));

    let tunnel = restore(saved, sockets, Arc::default());
    assert_eq!(tunnel.settings.limits.memory.held(), held);
    tunnel
}

impl Pair {
    fn rebuilt(self) -> Self {
        Self {
            client: rebuild(self.client),
            server: rebuild(self.server),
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
fn streams_stay_whole_when_both_ends_are_rebuilt_after_every_turn() {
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
        pair = pair.rebuilt();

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
    }
    assert_eq!(was_saved_with, [true; 6]);

    for (apps, both) in &streams {
        assert!(both.iter().all(|it| it.received == it.bytes));
        for tunnel in [&mut pair.client, &mut pair.server] {
            assert!(matches!(outcome(tunnel, apps.id), Poll::Ready(Ok(()))));
        }
    }
    for tunnel in [&pair.client, &pair.server] {
        let memory = &tunnel.settings.limits.memory;
        assert_eq!(memory.held(), 0);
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
