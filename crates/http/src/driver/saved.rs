//! Takes an inspected connection out of one process, and puts it into another.
//!
//! Dials and calls that are under way stay behind, and the other process makes them again.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use culvert_codec::codec;
use culvert_net::{BufferedIo, SavedSide};
use culvert_policy::Engine;
use tokio::net::TcpStream;

use super::io::HttpIo;
use super::state::{Client, Driver, Upstream};
use crate::connection::SavedManager;
use crate::context::CountConnection;
use crate::machine::UpstreamId;

/// An inspected connection as plain data. Its open requests hold their callers' tokens.
#[derive(Clone)]
pub struct SavedInspection {
    manager: SavedManager,
    /// Those that have a socket.
    upstreams: Vec<(UpstreamId, SavedSide)>,
    has_sent_end: bool,
    has_read_end: bool,
    stalled_since: Option<Instant>,
    linger_until: Option<Instant>,
}

codec! {
    struct SavedInspection {
        manager, upstreams, has_sent_end, has_read_end, stalled_since, linger_until,
    } check |it| {
        it.upstreams.is_sorted_by(|a, b| a.0 < b.0)
            && it.upstreams.iter().all(|(id, _)| it.manager.has_upstream(*id))
    }
}

impl SavedInspection {
    /// Whether `engine` would cut an open request for want of its issuer's keys.
    pub fn needs_other_keys(&self, engine: &Engine) -> bool {
        engine.lacks_keys() && self.manager.needs_other_keys(engine)
    }

    /// How many connections to the application it has.
    pub fn sockets(&self) -> usize {
        self.upstreams.len()
    }
}

impl HttpIo {
    /// Copies the connection's state, and appends copies of the application's sockets to `sockets`.
    /// `None` if it is ending with an error.
    #[cold]
    pub fn save(&self, sockets: &mut Vec<OwnedFd>) -> io::Result<Option<SavedInspection>> {
        let Driver {
            manager,
            upstreams,
            client:
                Client {
                    has_sent_end,
                    has_read_end,
                    // Not while this handle lasts.
                    has_left: _,
                    reader: _,
                    writer: _,
                },
            stalled_since,
            linger_until,
            outcome,
            new_policy: _,
            charge: _,
            task: _,
        } = &*self.driver.borrow();
        if outcome.is_some() || manager.shared.outputs.error.is_some() {
            return Ok(None);
        }
        let mut open = Vec::from_iter(
            upstreams
                .iter()
                .filter_map(|it| Some((it.id, it.socket.as_ref()?))),
        );
        open.sort_unstable_by_key(|(id, _)| *id);
        for (_, socket) in &open {
            sockets.push(socket.side().io().as_fd().try_clone_to_owned()?);
        }
        Ok(Some(SavedInspection {
            manager: manager.save(),
            upstreams: (open.iter().map(|(id, it)| (*id, it.side().save()))).collect(),
            has_sent_end: *has_sent_end,
            has_read_end: *has_read_end,
            stalled_since: *stalled_since,
            linger_until: *linger_until,
        }))
    }

    /// Lets go of a connection that another process has taken. Its sockets are only closed, and its
    /// open requests are not reported.
    #[cold]
    pub fn release(&mut self) {
        let driver = &mut *self.driver.borrow_mut();
        driver.outcome = Some(Ok(()));
        driver.upstreams.clear();
    }
}

impl Driver {
    /// Has a driver that is new go on from `saved`, if its own policy allows that.
    #[cold]
    pub(super) fn restore(
        &mut self,
        saved: SavedInspection,
        sockets: Vec<TcpStream>,
        count_connection: &CountConnection,
    ) {
        self.manager.restore(saved.manager);
        (self.client.has_sent_end, self.client.has_read_end) =
            (saved.has_sent_end, saved.has_read_end);
        (self.stalled_since, self.linger_until) = (saved.stalled_since, saved.linger_until);
        for ((id, side), socket) in saved.upstreams.into_iter().zip(sockets) {
            let socket = BufferedIo::new(socket, &self.charge.account);
            socket.side().restore(side);
            // The first is counted together with the client. One past the limit is kept uncounted.
            let needs_permit = !self.upstreams.is_empty();
            self.upstreams.push(Upstream {
                id,
                socket: Some(socket),
                permit: needs_permit.then(count_connection).and_then(Result::ok),
                is_watched: false,
            });
        }
        self.run(|this, now| this.manager.resume(now));
    }
}
