//! A tunnel with its sockets, and one turn of its work.

use std::cell::RefCell;
use std::io::IoSlice;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::{Duration, Instant};

use culvert_net::{Io, Limit};
use culvert_proto::buffer::Buffer;
use culvert_proto::connect::{self, Event, Message};
use culvert_proto::h2::StreamId;
use foldhash::HashMap;
use smallvec::SmallVec;
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::memory::MemoryAccount;
use super::other_end::OtherEnd;
use super::ready::ReadyList;
use super::stream_relay::{StreamRelay, TunnelMut};
use super::transport::Transport;
use super::write::MAX_SLICES;
use super::{liveness, pressure};
use crate::placement::Load;
use crate::state::{SILENCE, SWEEP_INTERVAL, SendState, StreamState, TransportState, TunnelState};
use crate::{ErrorCode, Request, Response, Settings, StreamError, TunnelError};

pub(crate) type SharedTunnel = Rc<RefCell<Tunnel>>;

/// Consecutive payloads of one stream, which are gathered into one write.
type Payloads<'a> = SmallVec<[IoSlice<'a>; MAX_SLICES]>;

/// A tunnel's state, and beside it all that is not plain data. It never reads the clock.
pub(crate) struct Tunnel {
    pub(super) state: TunnelState,
    /// `None` once closed. Streams whose data is complete may outlive it.
    pub(super) transport: Option<Transport>,
    /// A stream stays here until its handle is dropped.
    pub(super) streams: HashMap<StreamId, StreamRelay>,

    /// Names the tunnel in the log.
    pub(super) id: u64,
    pub(super) settings: Arc<Settings>,
    pub(super) memory: MemoryAccount,
    pub(super) ready: Arc<ReadyList>,
    pub(super) shortcut: OtherEnd<Self>,
    /// The other half of the ready list, kept for its capacity.
    pub(super) woken: Vec<StreamId>,
    /// Requests received in this turn.
    pub(super) requests: Vec<(StreamId, Box<Request>)>,
    /// The task that waits for the peer's certificate to be revoked.
    pub(super) revocation: Option<AbortOnDropHandle<()>>,
}

/// What a turn leaves to do.
#[derive(PartialEq)]
pub(super) enum Turn {
    /// There is more work, which should wait until others have had their turn.
    Busy,
    Idle,
    Finished,
}

/// What other tasks call, between turns.
impl Tunnel {
    pub(crate) fn new(
        state: TunnelState,
        transport: TransportState,
        socket: Box<dyn Io>,
        settings: Arc<Settings>,
    ) -> Self {
        let transport = Transport {
            state: transport,
            socket,
        };
        Self::with_transport(state, Some(transport), settings)
    }

    pub(super) fn with_transport(
        mut state: TunnelState,
        mut transport: Option<Transport>,
        settings: Arc<Settings>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        let id = NEXT_ID.fetch_add(1, Relaxed);
        debug!(target: "tunnel", tunnel = id, role = ?state.role, "tunnel established");
        if let Some(transport) = &mut transport {
            transport.measure_round_trip(&mut state.h2);
        }
        Self {
            state,
            transport,
            streams: HashMap::default(),
            id,
            memory: MemoryAccount::new(settings.limits.memory.clone()),
            settings,
            ready: Arc::default(),
            shortcut: OtherEnd::Apart,
            woken: Vec::new(),
            requests: Vec::new(),
            revocation: None,
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Whether a client may open another stream now.
    pub(crate) fn can_open(&self) -> bool {
        self.state.h2.can_open() && !self.is_silent()
    }

    /// Whether the peer has ignored a ping for a while. Those who wait for an answer from it are
    /// woken when this becomes true.
    pub(crate) fn is_silent(&self) -> bool {
        self.state.liveness.is_silent
    }

    /// Whether the peer has just been heard from.
    pub(crate) fn is_lively(&self, now: Instant) -> bool {
        now < self.state.h2.last_heard() + SILENCE
    }

    pub(crate) fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub(crate) fn load(&self, now: Instant) -> Load {
        let transport = self.transport.as_ref().map(|it| &it.state);
        Load {
            streams: self.streams.len(),
            new_streams: self.state.new_streams(now).min(self.streams.len()),
            is_congested: transport.is_some_and(|it| it.is_congested(now)),
            min_rtt: transport.map_or(Duration::ZERO, |it| it.min_rtt),
        }
    }

    /// Whether new streams may still come.
    pub(crate) fn is_admitting(&self) -> bool {
        self.state.h2.is_admitting()
    }

    /// Whether the tunnel is draining, or will be from its next turn.
    pub(crate) fn is_retiring(&self, now: Instant) -> bool {
        self.state.is_retiring(now)
    }

    /// Stops new streams. The tunnel closes with its last one.
    pub(crate) fn drain(&mut self, now: Instant) {
        debug!(target: "tunnel", tunnel = self.id, reason = "requested", "draining");
        self.state.h2.drain(now);
        self.ready.wake_task();
    }

    /// Has the tunnel drain after `lifetime`.
    pub(crate) fn retire_after(&mut self, lifetime: Duration, now: Instant) {
        self.state.retire_at = now.checked_add(lifetime);
    }

    /// Sends a CONNECT.
    pub(super) fn open(
        &mut self,
        request: &Request,
        now: Instant,
    ) -> Result<StreamId, StreamError> {
        let id = connect::open(&mut self.state.h2, request, now);
        let id = id.ok_or_else(|| self.state.refusal())?;
        let authority = &*request.authority;
        debug!(target: "tunnel", tunnel = self.id, stream = id, authority, "CONNECT sent");
        self.add_stream(id, StreamState::default());
        self.state.note_opened(now);
        self.ready.wake_task();
        Ok(id)
    }

    /// Answers a CONNECT.
    pub(super) fn respond(&mut self, id: StreamId, response: &Response) {
        let status = response.status.as_u16();
        debug!(target: "tunnel", tunnel = self.id, stream = id, status, "CONNECT answered");
        connect::respond(&mut self.state.h2, id, response);
        self.ready.wake_task();
    }

    /// Forgets a stream. If it is still open and has no socket, the peer is told `code`.
    pub(super) fn remove(&mut self, id: StreamId, code: ErrorCode) {
        debug!(target: "tunnel", tunnel = self.id, stream = id, "stream closed");
        if let Some(stream) = self.streams.remove(&id) {
            if stream.state.send == SendState::Queued {
                self.state.scheduler.remove(id);
            }
            stream.abandon(code, &mut self.split().1);
        }
        if self.state.h2.has_queued() || self.streams.is_empty() {
            self.ready.wake_task();
        }
    }

    /// Resets every stream and closes the socket, with no word to the peer.
    pub(super) fn abort(&mut self) {
        let error = self.state.error.get_or_insert_with(|| {
            debug!(target: "tunnel", tunnel = self.id, "tunnel aborted");
            Arc::new(TunnelError::Closed)
        });
        let error = StreamError::Tunnel(error.clone());
        let (streams, mut tunnel) = self.split();
        for stream in streams.values_mut() {
            stream.reset(error.clone(), &mut tunnel);
        }
        self.state.h2.go_away(None);
        self.close_transport();
    }

    pub(super) fn add_stream(&mut self, id: StreamId, state: StreamState) {
        let stream = StreamRelay {
            id,
            state,
            socket: None,
            waker: self.ready.waker(id),
            owner: None,
            was_large: false,
            is_bulk: false,
        };
        self.streams.insert(id, stream);
        self.state.idle_until = None;
    }
}

/// What the tunnel's own task does.
impl Tunnel {
    pub(super) fn turn(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
        now: Instant,
    ) -> Turn {
        let mut woken = mem::take(&mut self.woken);
        self.ready.take(&mut woken, cx);
        for id in woken.drain(..) {
            self.with_stream(id, now, |stream, tunnel| stream.handle_wake(tunnel, now));
        }
        self.woken = woken;

        let mut is_busy = false;
        if self.state.error.is_none() {
            match self.exchange(cx, scratch, now) {
                Ok(more) => is_busy = more,
                Err(error) => self.end(error, scratch, now),
            }
        }
        if self.state.sweep_at.is_some_and(|at| at <= now) {
            self.sweep(now);
            is_busy = true;
        }

        if let (Some(deadline), Some(transport)) = (self.state.linger_until, &mut self.transport) {
            scratch.clear();
            let closed = transport.poll_close(cx, scratch, &mut self.memory);
            if closed.is_ready() || deadline <= now {
                self.close_transport();
            }
        }
        match is_busy {
            _ if self.transport.is_none() && self.streams.is_empty() => Turn::Finished,
            true => Turn::Busy,
            false => Turn::Idle,
        }
    }

    /// Receives a batch and sends one. Returns whether there is more to do at once.
    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut Buffer,
        now: Instant,
    ) -> Result<bool, TunnelError> {
        let transport = self.transport.as_mut().ok_or(TunnelError::Closed)?;
        let limits = &self.settings.limits;
        let is_paused = pressure::should_pause(&mut self.state, &self.streams, limits, now);
        let more_to_receive = match is_paused {
            true => Ok(false),
            false => transport.receive(cx, scratch),
        };
        let dispatched = self.dispatch(scratch.filled(), now);
        for _ in 0..self.state.h2.take_refusals() {
            self.settings.limits.hits.record(Limit::Streams);
        }
        dispatched?;
        let more_to_receive = more_to_receive?;
        if let Some(transport) = &mut self.transport {
            let (h2, max_window) = (&mut self.state.h2, self.settings.connection_window);
            transport.tune_windows(h2, scratch.len(), max_window, now);
            if !more_to_receive {
                transport.expect(h2.announced())?;
            }
        }
        if self.settings.limits.memory.is_exceeded() {
            self.shed();
        }
        let limits = &self.settings.limits;
        pressure::resize_windows(&mut self.state, &mut self.memory, limits, now);

        if self.streams.is_empty() {
            self.state.note_idle(self.settings.idle_timeout, now);
        }
        if let Some(reason) = self.state.take_due_drain(now) {
            debug!(target: "tunnel", reason, "draining");
            self.state.h2.drain(now);
        }
        if let Some(transport) = &mut self.transport {
            let (state, streams) = (&mut self.state, &mut self.streams);
            liveness::handle_timeout(state, transport, streams, &self.settings, now)?;
        }
        // Whatever stops the tunnel, such as a new NetworkPolicy, must stop the payload too.
        if self.is_silent() || is_paused {
            self.close_shortcut();
        }

        let more_to_pass = self.pass_streams(scratch, now);
        Ok(self.send(cx, scratch, now)? || more_to_receive || more_to_pass)
    }

    /// Acts on the frames in `input`.
    fn dispatch(&mut self, mut input: &[u8], now: Instant) -> Result<(), TunnelError> {
        let (mut payloads, mut payloads_id) = (Payloads::new(), 0);
        loop {
            let event = connect::receive(&mut self.state.h2, &mut input, now);
            let continues = matches!(event, Ok(Some(Event::Data { id, .. })) if id == payloads_id);
            if !continues || payloads.len() == MAX_SLICES {
                self.deliver(payloads_id, &mut payloads, now);
            }

            let (id, end) = match event? {
                None => return Ok(()),
                Some(Event::Aborted { code }) => return Err(TunnelError::Aborted(code)),
                Some(Event::Data { id, bytes, end }) => {
                    payloads_id = id;
                    payloads.extend((!bytes.is_empty()).then(|| IoSlice::new(bytes)));
                    (id, end)
                }
                Some(Event::Headers { id, headers, end }) => {
                    self.handle_headers(id, headers, now);
                    (id, end)
                }
                Some(Event::Reset { id, code }) => {
                    self.handle_reset(id, code, now);
                    continue;
                }
                Some(Event::Credit { id }) => {
                    self.with_stream(id, now, |stream, _| stream.handle_credit());
                    continue;
                }
                Some(Event::CreditAll) => {
                    self.unblock_streams();
                    continue;
                }
                Some(Event::GoAway { last }) => {
                    self.handle_go_away(last);
                    continue;
                }
            };
            if end {
                self.deliver(id, &mut payloads, now);
                self.update(id, now, |stream, tunnel| stream.handle_end(tunnel, now));
            }
        }
    }

    pub(super) fn unblock_streams(&mut self) {
        for stream in self.streams.values_mut() {
            if stream.handle_credit() {
                self.state.scheduler.wake(stream.id, stream.state.finish);
            }
        }
    }

    fn deliver(&mut self, id: StreamId, payloads: &mut Payloads<'_>, now: Instant) {
        if !payloads.is_empty() {
            self.update(id, now, |stream, tunnel| {
                stream.handle_data(payloads, tunnel, now)
            });
            payloads.clear();
        }
    }

    fn handle_headers(&mut self, id: StreamId, message: Message, now: Instant) {
        match message {
            Message::Request(request) => {
                let authority = &*request.authority;
                debug!(target: "tunnel", stream = id, authority, "CONNECT received");
                self.add_stream(id, StreamState::default());
                self.requests.push((id, request));
            }
            Message::Response(response) => {
                let status = response.status.as_u16();
                debug!(target: "tunnel", stream = id, status, "answer received");
                self.update(id, now, |stream, _| stream.handle_response(response));
            }
        }
    }

    fn handle_reset(&mut self, id: StreamId, code: ErrorCode, now: Instant) {
        debug!(target: "tunnel", stream = id, %code, "stream reset");
        let error = match code {
            ErrorCode::REFUSED_STREAM => StreamError::Refused,
            _ => StreamError::Reset(code),
        };
        self.update(id, now, |stream, tunnel| {
            stream.handle_peer_gone(error, tunnel)
        });
    }

    fn handle_go_away(&mut self, last: StreamId) {
        debug!(target: "tunnel", last_stream = last, "GOAWAY received");
        self.state.peer_is_leaving = true;
        let (streams, mut tunnel) = self.split();
        for stream in streams.values_mut() {
            match stream.id > last {
                true => stream.reset(StreamError::Refused, &mut tunnel),
                false => stream.wake_owner(),
            }
        }
    }

    fn sweep(&mut self, now: Instant) {
        let limits = self.settings.limits.clone();
        let (streams, mut tunnel) = self.split();
        let mut next = None;
        let is_due = |it: &&mut StreamRelay| it.state.needs_sweep() || it.state.is_queued();
        for stream in streams.values_mut().filter(is_due) {
            stream.sweep(&limits, &mut tunnel);
            next = Some(now + SWEEP_INTERVAL);
        }
        self.state.sweep_at = next;
        self.shed();
    }

    fn shed(&mut self) {
        let limits = self.settings.limits.clone();
        let (streams, mut tunnel) = self.split();
        pressure::shed(streams, &mut tunnel, &limits);
    }

    /// Tells the peer and the streams that the tunnel is over.
    fn end(&mut self, error: TunnelError, scratch: &mut Buffer, now: Instant) {
        debug!(target: "tunnel", reason = %error, streams = self.streams.len(), "tunnel ended");
        error.record(&self.settings.limits.hits);
        let error = Arc::new(error);
        scratch.clear();
        self.state.end(error.clone(), scratch, now);
        if let Some(transport) = &mut self.transport {
            transport.start_close(scratch, &mut self.memory);
        }

        let (streams, mut tunnel) = self.split();
        for stream in streams.values_mut() {
            stream.handle_peer_gone(StreamError::Tunnel(error.clone()), &mut tunnel);
        }
    }

    fn close_transport(&mut self) {
        self.state.linger_until = None;
        if let Some(transport) = self.transport.take() {
            transport.close(&mut self.memory);
        }
    }

    /// Runs `f` on a stream, and queues the stream for sending if `f` returns true.
    fn with_stream(
        &mut self,
        id: StreamId,
        now: Instant,
        f: impl FnOnce(&mut StreamRelay, &mut TunnelMut<'_>) -> bool,
    ) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let (h2, memory) = (&mut self.state.h2, &mut self.memory);
        let other_end = self.shortcut.ready_list();
        if f(
            stream,
            &mut TunnelMut {
                h2,
                memory,
                other_end,
            },
        ) {
            self.state.scheduler.wake(id, stream.state.finish);
        }
        self.state.schedule_sweep(&stream.state, now);
    }

    pub(super) fn update(
        &mut self,
        id: StreamId,
        now: Instant,
        f: impl FnOnce(&mut StreamRelay, &mut TunnelMut<'_>),
    ) {
        self.with_stream(id, now, |stream, tunnel| {
            f(stream, tunnel);
            false
        });
    }

    pub(super) fn split(&mut self) -> (&mut HashMap<StreamId, StreamRelay>, TunnelMut<'_>) {
        let (h2, memory) = (&mut self.state.h2, &mut self.memory);
        let other_end = self.shortcut.ready_list();
        (
            &mut self.streams,
            TunnelMut {
                h2,
                memory,
                other_end,
            },
        )
    }
}
