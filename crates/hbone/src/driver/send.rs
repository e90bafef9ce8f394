//! Fills a tunnel's batches: control frames first, and then streams in the scheduler's order.

use std::task::Context;
use std::time::Instant;

use culvert_proto::buffer::{BATCH, Buffer};
use culvert_proto::tls::MAX_PLAINTEXT;

use super::Tunnel;
use crate::TunnelError;
use crate::state::Class;

/// The batch while memory is tight. What the socket does not take of a batch has to be held.
const SMALL_BATCH: usize = 32 * 1024;

/// With batches below this, a whole record takes long to arrive, and none of it can be read before.
const SLOW_BATCH: usize = 2 * MAX_PLAINTEXT;

impl Tunnel {
    /// Fills a batch and writes it. Returns whether another could follow at once.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
        now: Instant,
    ) -> Result<bool, TunnelError> {
        let transport = self.transport.as_mut().ok_or(TunnelError::Closed)?;
        let mut is_flushed = transport.flush(cx, &mut self.memory)?;
        let batch = transport.state.send_rate.batch(now);
        if is_flushed && batch < SLOW_BATCH {
            // What is urgent gets a record of its own.
            is_flushed = self.send_batch(cx, scratch, batch, Class::Sparse, now)?;
        }
        if is_flushed {
            is_flushed = self.send_batch(cx, scratch, batch, Class::Busy, now)?;
        }

        let (h2, has_streams_queued) = (&self.state.h2, self.has_streams_queued());
        let transport = self.transport.as_mut().ok_or(TunnelError::Closed)?;
        let more = is_flushed
            && (h2.has_queued()
                || has_streams_queued && h2.has_credit() && transport.has_room(cx)?);
        let is_waiting = !is_flushed || has_streams_queued && !more;
        transport.state.note_send_wait(is_waiting, now);
        if has_streams_queued && !more {
            // Nothing reads their sockets meanwhile. A ztunnel whose readers have stalled returns no
            // credit until it is told that their writers have gone.
            self.state.sweep_soon(now);
        }
        if is_flushed && !more && self.streams.is_empty() && !self.is_admitting() {
            return Err(TunnelError::Closed);
        }
        Ok(more)
    }

    /// Whether any stream waits to send through the tunnel.
    fn has_streams_queued(&self) -> bool {
        !self.state.scheduler.is_empty() && !self.has_shortcut()
    }

    /// Sends control frames, and about `batch` bytes from the classes down to `lowest`. Returns
    /// whether the socket took it all.
    fn send_batch(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Buffer,
        batch: usize,
        lowest: Class,
        now: Instant,
    ) -> Result<bool, TunnelError> {
        let has_streams_queued = self.has_streams_queued();
        let transport = self.transport.as_mut().ok_or(TunnelError::Closed)?;
        // Responses go before their streams' data, and ends and resets after it.
        out.clear();
        self.state.h2.take_queued(out, BATCH);
        if has_streams_queued && transport.has_room(cx)? {
            self.read_streams(out, batch, lowest, now);
            self.state.h2.take_queued(out, BATCH);
        }
        let transport = self.transport.as_mut().ok_or(TunnelError::Closed)?;
        transport.send(cx, out, &mut self.memory, now)
    }

    fn read_streams(&mut self, out: &mut Buffer, batch: usize, lowest: Class, now: Instant) {
        let capacity = match self.settings.limits.memory.is_tight() {
            true => SMALL_BATCH,
            false => BATCH,
        };
        let quantum = batch.min(capacity);
        let is_contended = (self.transport.as_ref()).is_some_and(|it| it.state.is_send_waiting());
        // Without the connection's credit, streams keep their places until it comes.
        while out.len() < quantum
            && self.state.h2.has_credit()
            && let Some(class) = self.state.scheduler.next_class(quantum)
            && class <= lowest
            && let Some(id) = self.state.scheduler.pop(class)
        {
            let (streams, mut tunnel) = self.split();
            let Some(stream) = streams.get_mut(&id) else {
                continue;
            };
            if is_contended && class == Class::Sparse && stream.unread() > quantum {
                // Else small messages would wait for the first turn of every new download.
                let finish = stream.state.finish;
                self.state.scheduler.requeue(class, id, finish);
                continue;
            }
            // A turn is a whole quantum, even after others', so that shares are even.
            let start = out.len();
            let has_more = stream.send(&mut tunnel, out, capacity.min(start + quantum));

            let Some(stream) = self.streams.get_mut(&id) else {
                continue;
            };
            let (scheduler, finish) = (&mut self.state.scheduler, &mut stream.state.finish);
            scheduler.charge(class, finish, out.len() - start, quantum);
            if has_more {
                scheduler.requeue(class, id, *finish);
            }
            self.state.schedule_sweep(&stream.state, now);
        }
    }
}
