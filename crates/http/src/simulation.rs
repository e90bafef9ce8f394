//! Runs an inspected connection with no socket and no clock, for tests and fuzzers.

use std::net::SocketAddr;
use std::time::Duration;

use culvert_policy::{Connection, Engine};

use crate::connection::ConnectionManager;
use crate::filter::FilterChain;
use crate::machine::{Event, Now, Side};
use crate::outputs::Then;
use crate::{ConnectionInfo, Error, Metrics};

/// A plaintext connection to port 80, whose two ends are played by the caller. Both take at once
/// whatever is written to them.
pub struct Simulation {
    manager: ConnectionManager,
    now: Now,
    /// What the client has been sent.
    pub client: Received,
    /// What the application has been sent, on each of its connections.
    pub upstreams: Vec<Received>,
    /// Why the connection was cut, if it was.
    pub error: Option<Error>,
}

/// What one end of a [`Simulation`] has been sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// The bytes, which may be taken out.
    pub bytes: Vec<u8>,
    /// Whether a FIN followed them.
    pub is_finished: bool,
    /// Whether a reset did.
    pub is_reset: bool,
}

impl Simulation {
    /// Opens a connection under `engine`'s policy.
    pub fn new(engine: &Engine) -> Self {
        let source = SocketAddr::from(([192, 0, 2, 1], 5000));
        let destination = SocketAddr::from(([192, 0, 2, 2], 80));
        let info = ConnectionInfo {
            connection: Connection::new(source.ip(), destination),
            source,
            destination,
            identity: None,
            metrics: Metrics::new(&prometheus::Registry::new()).expect("the registry is new"),
            reporter: Box::new(()),
        };
        let chain = FilterChain::new(info, engine.clone());
        Self {
            manager: ConnectionManager::new(chain, Default::default(), false),
            now: Now::read(),
            client: Received::default(),
            upstreams: vec![Received::default()],
            error: None,
        }
    }

    /// The client sends `bytes`. With none, it sends a FIN.
    pub fn client_sends(&mut self, bytes: &[u8]) {
        self.send(Side::Client, bytes);
    }

    /// The application sends `bytes` on one of its connections. With none, it sends a FIN.
    pub fn upstream_sends(&mut self, index: usize, bytes: &[u8]) {
        self.send(Side::Upstream(index as u32), bytes);
    }

    /// Changes the policy.
    pub fn set_policy(&mut self, engine: &Engine) {
        self.run(|manager, now| manager.set_policy(engine.clone(), now));
    }

    /// Has the proxy drain.
    pub fn drain(&mut self) {
        self.run(|manager, now| manager.handle_event(Event::Drain, now));
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        (self.now.instant, self.now.wall) = (self.now.instant + time, self.now.wall + time);
        if (self.manager.deadline()).is_some_and(|at| at <= self.now.instant) {
            self.run(|manager, now| manager.handle_event(Event::Timeout, now));
        }
    }

    /// Goes on with a copy of the connection's state, as another process would.
    pub fn save_and_restore(&mut self) {
        if !self.client.is_reset {
            let saved = self.save();
            self.restore(&saved).expect("a live state is valid");
        }
    }

    /// The connection's state, in the hand-over's format.
    pub fn save(&self) -> Vec<u8> {
        culvert_codec::encode(&self.manager.save(), self.now.instant).to_vec()
    }

    /// Goes on from what [`Self::save`] gave, unless it has been damaged beyond use.
    pub fn restore(&mut self, saved: &[u8]) -> Result<(), culvert_codec::DecodeError> {
        (self.manager).restore(culvert_codec::decode(saved, self.now.instant)?);
        Ok(())
    }

    /// The memory that the connection's buffers hold.
    pub fn held_bytes(&mut self) -> usize {
        self.manager.shrink()
    }

    /// Gives what one turn makes of `bytes` for the side `to`, before any of that is written.
    #[cfg(test)]
    pub(crate) fn backlog_after_one_turn(&mut self, from: Side, bytes: &[u8], to: Side) -> usize {
        self.manager.handle_data(from, bytes, self.now).unwrap();
        let backlog = self.manager.shared.outputs.backlog(to);
        self.run(|_, _| Ok(()));
        backlog
    }

    fn send(&mut self, from: Side, bytes: &[u8]) {
        self.run(|manager, now| match bytes {
            [] => manager.handle_end(from, now),
            _ => manager.handle_data(from, bytes, now),
        });
    }

    fn run(&mut self, work: impl FnOnce(&mut ConnectionManager, Now) -> Result<(), Error>) {
        if self.client.is_reset {
            return;
        }
        let outcome = work(&mut self.manager, self.now).and_then(|()| self.settle());
        if let Some(error) = self.manager.shared.outputs.error.take() {
            self.error = Some(*error);
        }
        if let Err(error) = outcome {
            self.error = Some(error);
            self.client.is_reset = true;
            self.upstreams.iter_mut().for_each(|it| it.is_reset = true);
        }
    }

    fn settle(&mut self) -> Result<(), Error> {
        loop {
            let outputs = &mut self.manager.shared.outputs;
            let opened = outputs
                .upstreams
                .last()
                .map_or(0, |(id, _)| *id as usize + 1);
            self.upstreams
                .resize_with(opened.max(self.upstreams.len()), Received::default);
            let upstreams = (0..).map(Side::Upstream).zip(&mut self.upstreams);
            let mut has_written = false;
            for (side, received) in upstreams.chain([(Side::Client, &mut self.client)]) {
                let Some(output) = outputs.get_mut(side) else {
                    received.is_reset = true;
                    continue;
                };
                has_written |= !output.backlog().is_empty();
                received.bytes.extend_from_slice(output.backlog());
                received.is_finished = output.then != Then::More;
                output.advance(output.backlog().len());
            }
            if !has_written && !self.manager.shared.effects.must_yield() {
                return Ok(());
            }
            self.manager.start_turn(self.now)?;
            self.manager.handle_event(Event::Written, self.now)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use culvert_proto::h2::{PREFACE, Queue, flag, kind};

    use super::*;
    use crate::filter::tests::deny_path;

    /// What each side sends before the state is saved, and after.
    fn dialogues() -> [[Vec<u8>; 4]; 2] {
        let frames = |stream: Option<&[u8]>, preface: &[u8]| {
            let mut frames = Queue(preface.to_vec());
            frames.settings(&[]);
            frames.headers(1, 0, stream.unwrap_or(&[0x88]));
            frames.frame(kind::DATA, 0, 1, &[0; 100]);
            frames.window_update(0, 1000);
            frames.window_update(1, 1000);
            frames.frame(kind::DATA, flag::END_STREAM, 1, &[0; 100]);
            frames.headers(3, 0, stream.unwrap_or(&[0x88]));
            let rest = frames.0.split_off(preface.len() + 60);
            (frames.0, rest)
        };
        let (request, response) = (
            frames(Some(b"\x83\x86\x84\x41\x01a"), PREFACE),
            frames(None, &[]),
        );
        let http1 = [
            "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbo",
            "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbo",
            "dy\r\n0\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n",
            "dy",
        ];
        [
            http1.map(Vec::from),
            [request.0, response.0, request.1, response.1],
        ]
    }

    #[test]
    fn a_state_with_any_one_number_damaged_is_refused_or_runs_without_a_panic() {
        let engine = deny_path("/admin");
        let largest = [&[0xff; 9][..], &[1]].concat();
        for [request, response, upload, download] in dialogues() {
            let mut simulation = Simulation::new(&engine);
            simulation.client_sends(&request);
            simulation.upstream_sends(0, &response);
            assert!(simulation.error.is_none() && !simulation.client.bytes.is_empty());
            let (saved, now, mut accepted) = (simulation.save(), simulation.now, 0);
            for at in 0..saved.len() {
                let end = (at..saved.len()).find(|&it| saved[it] < 0x80).unwrap_or(at);
                for number in [
                    &[0][..],
                    &[1],
                    &[3],
                    &[0xff, 0xff, 0xff, 0xff, 0x0f],
                    &largest,
                ] {
                    if simulation
                        .restore(&[&saved[..at], number, &saved[end + 1..]].concat())
                        .is_err()
                    {
                        continue;
                    }
                    accepted += 1;
                    let manager = &mut simulation.manager;
                    let _ = (manager.resume(now))
                        .and_then(|()| manager.start_turn(now))
                        .and_then(|()| manager.handle_data(Side::Client, &upload, now))
                        .and_then(|()| manager.handle_data(Side::Upstream(0), &download, now))
                        .and_then(|()| manager.handle_event(Event::Timeout, now))
                        .and_then(|()| manager.handle_end(Side::Client, now));
                    manager.shrink();
                }
            }
            assert!(accepted > 50, "{accepted}");
        }
    }
}
