//! Two tunnels joined in memory, with no runtime, and a clock that only the test moves.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use culvert_net::Pipe;
use culvert_proto::Role;
use culvert_proto::h2::StreamId;
use culvert_proto::tls::Handshake;
use culvert_testkit::certs::{TestCa, id};
use http::StatusCode;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Tunnel;
use super::scratch::with_scratch;
use super::tunnel::Turn;
use crate::state::{TransportState, TunnelState};
use crate::{Request, Settings, StreamError, TunnelError};

mod outages;
mod pressure;
mod restore;
mod slow_link;
mod timers;

struct Pair {
    client: Tunnel,
    server: Tunnel,
    now: Instant,
}

/// A stream, and the application at each end of it.
struct Apps {
    id: StreamId,
    client: Pipe,
    server: Pipe,
}

impl Pair {
    /// Two tunnels that have had no turn. Each has settings, and so a memory budget, of its own.
    fn new(settings: impl Fn() -> Settings) -> Self {
        let identity = "cluster.local/ns/a/sa/a";
        let credentials = TestCa::new().credentials(identity);
        let mut client = Handshake::client(credentials.client_config(&[id(identity)])).unwrap();
        let mut server = Handshake::server(credentials.server_config()).unwrap();
        while client.state().is_handshaking() {
            client.read(&server.take_outgoing()).unwrap();
            server.read(&client.take_outgoing()).unwrap();
        }
        let to_client = server.take_outgoing();

        let now = Instant::now();
        let start = |handshake: Handshake, unread, socket: Pipe| {
            let settings = settings();
            let state = TunnelState::new(handshake.role(), &settings, now);
            let records = handshake.finish(settings.record_layer, settings.records_per_key);
            let transport = TransportState::new(records.unwrap(), unread);
            Tunnel::new(state, transport, Box::new(socket), Arc::new(settings))
        };
        let (near, far) = Pipe::pair();
        Self {
            client: start(client, to_client, near),
            server: start(server, Vec::new(), far),
            now,
        }
    }

    fn turn(&mut self, role: Role) -> Turn {
        let tunnel = match role {
            Role::Client => &mut self.client,
            Role::Server => &mut self.server,
        };
        with_scratch(|scratch| tunnel.turn(&mut cx(), scratch, self.now))
    }

    /// Gives both ends enough turns for any exchange of control frames.
    fn exchange(&mut self) {
        for _ in 0..4 {
            self.turn(Role::Client);
            self.turn(Role::Server);
        }
    }

    /// Lets `seconds` pass. Only `running` get turns, and only when their own deadlines ask for one.
    fn wait(&mut self, seconds: u64, running: &[Role]) {
        let until = self.now + Duration::from_secs(seconds);
        let deadline = |this: &Self, role: &Role| match role {
            Role::Client => this.client.state.deadline(),
            Role::Server => this.server.state.deadline(),
        };
        while let Some(next) = running.iter().filter_map(|it| deadline(self, it)).min()
            && next <= until
        {
            assert!(next > self.now, "a deadline outlived its turn");
            self.now = next;
            for &role in running.iter().cycle().take(4 * running.len()) {
                self.turn(role);
            }
        }
        self.now = until;
    }

    fn request(&mut self) -> Result<StreamId, StreamError> {
        let request = Request {
            authority: "a:1".into(),
            ..Request::default()
        };
        self.client.open(&request, self.now)
    }

    fn open(&mut self) -> Apps {
        let id = self.request().unwrap();
        self.exchange();
        assert_eq!(self.server.requests.pop().unwrap().0, id);
        self.server.respond(id, &StatusCode::OK.into());
        self.exchange();
        let answer = self.client.streams.get_mut(&id).unwrap();
        assert!(matches!(answer.poll_response(&cx()), Poll::Ready(Ok(_))));

        let [client, server] = [&mut self.client, &mut self.server].map(|tunnel| {
            let (ours, theirs) = Pipe::pair();
            tunnel.streams.get_mut(&id).unwrap().attach(Box::new(ours));
            theirs
        });
        Apps { id, client, server }
    }
}

const BOTH: &[Role] = &[Role::Client, Role::Server];

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

fn error(tunnel: &Tunnel) -> Option<&TunnelError> {
    tunnel.state.error.as_deref()
}

fn outcome(tunnel: &mut Tunnel, id: StreamId) -> Poll<Result<(), StreamError>> {
    tunnel.streams.get_mut(&id).unwrap().poll_outcome(&cx())
}

/// Returns how much of `bytes` the pipe took.
fn write(pipe: &mut Pipe, bytes: &[u8]) -> usize {
    match Pin::new(pipe).poll_write(&mut cx(), bytes) {
        Poll::Ready(written) => written.unwrap(),
        Poll::Pending => 0,
    }
}

/// Appends up to `most` bytes to `all`, and returns whether the stream has ended.
fn read(pipe: &mut Pipe, most: usize, all: &mut Vec<u8>) -> bool {
    let mut space = vec![0; most];
    let mut buf = ReadBuf::new(&mut space);
    let read = Pin::new(pipe).poll_read(&mut cx(), &mut buf);
    all.extend(buf.filled());
    read.map(Result::unwrap).is_ready() && buf.filled().is_empty()
}

fn shut_down(pipe: &mut Pipe) {
    assert!(Pin::new(pipe).poll_shutdown(&mut cx()).is_ready());
}
