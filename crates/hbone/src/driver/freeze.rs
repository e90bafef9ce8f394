//! Takes a tunnel apart between two turns, and puts it together again, here or in another process.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use culvert_net::Io;
use culvert_proto::h2::StreamId;
use culvert_proto::tls::{Records, SavedRecords};

use super::transport::Transport;
use super::tunnel::Tunnel;
use crate::state::{SavedStream, SavedTransport, SavedTunnel, Stage};
use crate::{ErrorCode, Settings, StreamError, TlsError};

/// All with which a tunnel could seal a record or write one.
pub(crate) struct FrozenTransport {
    pub(crate) records: SavedRecords,
    pub(super) state: SavedTransport,
    pub(super) socket: Box<dyn Io>,
}

impl FrozenTransport {
    fn thaw(self) -> Result<Transport, TlsError> {
        Ok(Transport {
            state: self.state.join(Records::restore(self.records)?),
            socket: self.socket,
        })
    }
}

impl Tunnel {
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Its own socket, or with an id that of a stream.
    pub(crate) fn socket(&mut self, stream: Option<StreamId>) -> Option<&mut dyn Any> {
        Some(match stream {
            None => &mut *self.transport.as_mut()?.socket,
            Some(id) => &mut **self.streams.get_mut(&id)?.socket.as_mut()?,
        })
    }

    /// Copies its state and takes its transport, if its only open streams are `ids`, which must be
    /// in order and have their sockets. With `resets_others`, it makes that so.
    ///
    /// It must have no turn until it is [thawed](Self::thaw) or [released](Self::release).
    #[cold]
    pub(crate) fn freeze(
        &mut self,
        ids: &[StreamId],
        resets_others: bool,
    ) -> Option<(SavedTunnel, Option<FrozenTransport>)> {
        if let Some(Transport { state, .. }) = &self.transport
            && (self.state.error.is_some() || state.is_refused || !state.records.can_save())
        {
            return None;
        }
        // The two ends move one at a time.
        self.close_shortcut();
        let (all, mut tunnel) = self.split();
        let mut streams = Vec::new();
        for stream in all.values_mut() {
            match (&stream.state.stage, ids.binary_search(&stream.id).is_ok()) {
                (Stage::Relaying, true) => streams.push(stream.id),
                (Stage::Opening | Stage::Relaying, _) if !resets_others => return None,
                _ => {
                    stream.reset(StreamError::Reset(ErrorCode::CANCEL), &mut tunnel);
                    tunnel.close(stream.id, ErrorCode::CANCEL);
                }
            }
        }
        if streams.len() != ids.len() {
            return None;
        }
        let save = |id: &StreamId| (*id, SavedStream::new(&self.streams[id].state));
        let streams = ids.iter().map(save).collect();
        let frozen = self
            .transport
            .take()
            .and_then(|Transport { state, socket }| {
                let (records, state) = SavedTransport::split(state);
                let records = records.save().ok()?;
                Some(FrozenTransport {
                    records,
                    state,
                    socket,
                })
            });
        let transport = frozen.as_ref().map(|it| it.state.clone());
        Some((SavedTunnel::new(&self.state, transport, streams), frozen))
    }

    /// Goes on as if it had not been frozen.
    #[cold]
    pub(crate) fn thaw(&mut self, frozen: Option<FrozenTransport>) {
        match frozen.map(FrozenTransport::thaw).transpose() {
            Ok(transport) => self.transport = transport,
            Err(_) => self.abort(),
        }
        self.ready.wake_task();
    }

    /// Ends a tunnel, frozen or not, with no word to the peer.
    #[cold]
    pub(crate) fn release(&mut self) {
        self.abort();
        self.ready.wake_task();
    }

    /// Rebuilds a tunnel. Each of its streams waits to be given its socket.
    #[cold]
    pub(crate) fn restore(
        mut saved: SavedTunnel,
        transport: Option<(SavedRecords, Box<dyn Io>)>,
        settings: Arc<Settings>,
        now: Instant,
    ) -> Result<Self, TlsError> {
        let transport = match (saved.transport.take(), transport) {
            (Some(state), Some((records, socket))) => Some(
                FrozenTransport {
                    records,
                    state,
                    socket,
                }
                .thaw()?,
            ),
            (None, None) => None,
            _ => return Err(TlsError::Unsupported),
        };
        let (streams, unsent) = (
            std::mem::take(&mut saved.streams),
            transport.as_ref().map_or(0, |it| it.state.unsent.size()),
        );
        let mut this = Self::with_transport(saved.into_state(now), transport, settings);
        this.memory.hold(unsent);
        // Windows that have been granted cannot be taken back, whether or not there is room.
        this.memory.reserve_granted(this.state.h2.window_growth());
        for (id, stream) in streams {
            let state = stream.into_state();
            this.memory.hold(state.buffer.size());
            this.add_stream(id, state);
        }
        Ok(this)
    }
}
