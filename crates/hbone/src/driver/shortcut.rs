//! Keeps the payload in the process when both ends of a tunnel run on one thread.
//!
//! What one end reads from a stream's socket is then written to the socket of the same stream at the
//! other end. Only DATA frames are left out. Requests, answers, ends, resets and pings still cross the
//! tunnel, so a stream opens and ends as any other does.
//!
//! A shortcut opens before the first stream is answered, and never opens again once it has closed.
//! So no byte can overtake one that is in the tunnel.

use std::cell::RefCell;
use std::io::IoSlice;
use std::rc::{Rc, Weak};
use std::time::Instant;

use culvert_net::{SPLICE_THRESHOLD, Spliced, splice};
use culvert_proto::buffer::{BATCH, Buffer};
use culvert_proto::tls::SessionId;
use foldhash::HashMap;
use tracing::debug;

use super::other_end::OtherEnd;
use super::stream_relay::{StreamRelay, TunnelMut};
use super::{SharedTunnel, Tunnel};
use crate::StreamError;
use crate::state::{RecvState, SendState};

thread_local! {
    /// The client ends whose server may turn out to be here too.
    static CLIENTS: RefCell<HashMap<SessionId, Weak<RefCell<Tunnel>>>> = RefCell::default();
}

/// A place in [`CLIENTS`].
struct Offer(SessionId);

impl Drop for Offer {
    fn drop(&mut self) {
        let _ = CLIENTS.try_with(|clients| clients.borrow_mut().remove(&self.0));
    }
}

/// Lets the server of `session` find its client. A client finishes its handshake first.
pub(crate) fn offer_shortcut(client: &SharedTunnel, session: SessionId) {
    CLIENTS.with_borrow_mut(|clients| clients.insert(session, Rc::downgrade(client)));
    client.borrow_mut().shortcut = OtherEnd::Awaited(Box::new(Offer(session)));
}

/// Opens a shortcut if the client of `session` is on this thread. `server` must have had no turn.
pub(crate) fn accept_shortcut(server: &SharedTunnel, session: SessionId) {
    let Some(client) = CLIENTS.with_borrow(|clients| clients.get(&session)?.upgrade()) else {
        return;
    };
    for (end, other) in [(server, &client), (&client, server)] {
        let (end, ready) = (&mut *end.borrow_mut(), other.borrow().ready.clone());
        end.shortcut = OtherEnd::Here(Rc::downgrade(other), ready);
        debug!(target: "tunnel", tunnel = end.id, "shortcut opened");
    }
}

impl Tunnel {
    pub(crate) fn has_shortcut(&self) -> bool {
        self.shortcut.is_here()
    }

    /// Has both ends send their payload through the tunnel from now on.
    pub(super) fn close_shortcut(&mut self) {
        let Some(other) = self.shortcut.get() else {
            self.shortcut = OtherEnd::Apart;
            return;
        };
        for end in [self, &mut *other.borrow_mut()] {
            debug!(target: "tunnel", tunnel = end.id, "shortcut closed");
            end.shortcut = OtherEnd::Apart;
            end.unblock_streams();
            end.ready.wake_task();
        }
    }

    /// Moves about a batch over the shortcut, if there is one. Returns whether there is more.
    pub(super) fn pass_streams(&mut self, scratch: &mut Buffer, now: Instant) -> bool {
        let Some(other) = self.shortcut.get() else {
            return false;
        };
        let (other, mut total) = (&mut *other.borrow_mut(), 0);
        scratch.clear();
        while total < BATCH
            && let Some(class) = self.state.scheduler.next_class(BATCH)
            && let Some(id) = self.state.scheduler.pop(class)
        {
            let mut passed = 0;
            self.update(id, now, |from, tunnel| {
                passed = other.receive_from(from, tunnel, scratch.spare(), now);
            });
            total += passed;
            if let Some(stream) = self.streams.get_mut(&id) {
                let scheduler = &mut self.state.scheduler;
                scheduler.charge(class, &mut stream.state.finish, passed, BATCH);
                if stream.may_read() {
                    scheduler.requeue(class, id, stream.state.finish);
                }
            }
        }
        !self.state.scheduler.is_empty()
    }

    /// Takes about a batch from `from`, which is a stream of `sender`. Returns the bytes taken.
    fn receive_from(
        &mut self,
        from: &mut StreamRelay,
        sender: &mut TunnelMut<'_>,
        space: &mut [u8],
        now: Instant,
    ) -> usize {
        // All that is read may have to be held.
        let window = self.settings.limits.memory.window();
        let (mut passed, mut holds_bytes) = (0, false);
        self.update(from.id, now, |to, receiver| {
            while let room @ 1.. = room(to, window)
                && from.may_read()
                && passed < BATCH
            {
                passed += pass((from, sender), (to, receiver), &mut space[..room], now);
            }
            holds_bytes = !to.state.buffer.is_empty();
        });
        // Its task sends what it has queued, and times the readers that have fallen behind.
        if holds_bytes || self.state.h2.has_queued() {
            self.ready.wake_task();
        }
        if from.may_read() && passed < BATCH {
            from.state.send = SendState::Blocked;
        }
        passed
    }
}

/// The bytes that `to` can be given. This takes the place of HTTP/2's credit.
fn room(to: &StreamRelay, window: usize) -> usize {
    match (to.state.recv, &to.socket) {
        (RecvState::Open, Some(_)) if to.state.buffer.is_empty() => window,
        (RecvState::Open, None) if to.state.is_opening() => {
            window.saturating_sub(to.state.buffer.len())
        }
        _ => 0,
    }
}

/// Moves as much as `space` has room for, in one read and one write. Returns the bytes read.
fn pass(
    (from, sender): (&mut StreamRelay, &mut TunnelMut<'_>),
    (to, receiver): (&mut StreamRelay, &mut TunnelMut<'_>),
    space: &mut [u8],
    now: Instant,
) -> usize {
    let spliced = match (&mut from.socket, &mut to.socket) {
        (Some(source), Some(sink)) if from.is_bulk => {
            splice(&mut **source, &mut **sink, space.len())
        }
        _ => Ok(None),
    };
    let mut deliver = |to: &mut StreamRelay, bytes: &[u8]| {
        if !bytes.is_empty() {
            to.state.uncredited += bytes.len() as u32;
            to.handle_data(&mut [IoSlice::new(bytes)], receiver, now);
        }
    };
    let read = match spliced {
        Ok(None) => {
            let limit = if from.is_bulk {
                space.len()
            } else {
                space.len().min(SPLICE_THRESHOLD)
            };
            let read = from.read(&mut space[..limit], sender);
            deliver(to, &space[..read]);
            read
        }
        Ok(Some(Spliced {
            read,
            written,
            rest,
        })) => {
            (from.state.idle_sweeps, to.state.idle_sweeps) = (0, 0);
            match written {
                Ok(_) => deliver(to, &rest),
                failure => to.handle_written(failure, receiver, now),
            }
            read
        }
        Err(error) => {
            from.reset(StreamError::Io(error.kind()), sender);
            0
        }
    };
    if read > 0 {
        from.is_bulk = read >= SPLICE_THRESHOLD;
    }
    read
}
