//! All the state of an inspected connection, with no socket, waker or clock. As Envoy's connection
//! manager does, it picks the protocol, feeds it, and keeps it under the policy in force.

use std::sync::Arc;
use std::time::Instant;

use culvert_codec::codec;
use culvert_net::LimitHits;
use culvert_policy::{Engine, Traffic};
use culvert_proto::sniff::Protocol;
use culvert_proto::stats::ResponseFlag;
use tracing::debug;

use super::input::{End, Input};
use super::opaque::Opaque;
use super::sniffer::Sniffer;
use crate::filter::{Answer, FilterChain, RequestId, RequestState};
use crate::machine::{Effects, Event, Machine, Now, Outputs, Side, Turn, UpstreamId};
use crate::outputs::Then;
use crate::scratch::SCRATCH;
use crate::{Error, h1, h2};

pub(crate) struct ConnectionManager {
    pub(crate) codec: Codec,
    /// The client's comes first. A side with nothing waiting has none.
    pub(crate) inputs: Vec<Input>,
    pub(crate) shared: Shared,
    is_draining: bool,
    is_observed: bool,
}

/// The machine for what the connection speaks.
#[derive(Clone)]
pub(crate) enum Codec {
    Sniffing(Sniffer),
    Opaque(Box<Opaque>),
    Http1(Box<h1::Connection>),
    Http2(Box<h2::Connection>),
}

/// What the machine is lent for each [`Turn`].
pub(crate) struct Shared {
    pub(crate) chain: FilterChain,
    pub(crate) outputs: Outputs,
    pub(crate) effects: Effects,
    hits: Arc<LimitHits>,
}

impl ConnectionManager {
    pub(crate) fn new(chain: FilterChain, hits: Arc<LimitHits>, is_observed: bool) -> Self {
        Self {
            codec: Codec::Sniffing(Sniffer::default()),
            inputs: Vec::new(),
            shared: Shared {
                chain,
                outputs: Outputs::new(),
                effects: Effects::default(),
                hits,
            },
            is_draining: false,
            is_observed,
        }
    }

    /// Takes all of `bytes`. What the machine does not use is held.
    pub(crate) fn handle_data(
        &mut self,
        from: Side,
        mut bytes: &[u8],
        now: Now,
    ) -> Result<(), Error> {
        if !self.shared.hears(from) {
            return Ok(());
        }
        if !self.inputs.iter().any(|input| input.side == from) {
            let turn = &mut self.shared.turn(now);
            bytes = &bytes[self.codec.machine_mut().handle_data(from, bytes, turn)?..];
            self.choose_codec(now)?;
        }
        if !bytes.is_empty() {
            self.input(from).push(bytes);
        }
        self.offer_inputs(now)
    }

    /// Notes a FIN.
    pub(crate) fn handle_end(&mut self, from: Side, now: Now) -> Result<(), Error> {
        self.input(from).end = End::Arrived;
        self.offer_inputs(now)
    }

    pub(crate) fn handle_event(&mut self, event: Event, now: Now) -> Result<(), Error> {
        self.is_draining |= matches!(event, Event::Drain);
        if !self.shared.outputs.is_closing() {
            let turn = &mut self.shared.turn(now);
            self.codec.machine_mut().handle_event(event, turn)?;
            self.choose_codec(now)?;
        }
        self.offer_inputs(now)
    }

    /// Checks the connection and its open requests under a new policy.
    pub(crate) fn set_policy(&mut self, engine: Engine, now: Now) -> Result<(), Error> {
        self.shared.chain.engine = engine;
        let FilterChain { info, engine, .. } = &self.shared.chain;
        let (connection, traffic) = match &self.codec {
            Codec::Opaque(opaque) => (&opaque.connection, opaque.traffic),
            _ => (&info.connection, Traffic::Http),
        };
        SCRATCH
            .with_borrow_mut(|scratch| engine.recheck(connection, traffic, scratch))
            .map_err(|verdict| Error::Revoked(verdict.to_string()))?;
        self.handle_event(Event::PolicyChanged, now)
    }

    /// Goes on after [`Effects::must_yield`].
    pub(crate) fn start_turn(&mut self, now: Now) -> Result<(), Error> {
        self.shared.effects.heads = 0;
        self.offer_inputs(now)
    }

    /// Ends the requests that are still open.
    pub(crate) fn abort(&mut self, flag: ResponseFlag, now: Now) {
        let turn = &mut self.shared.turn(now);
        self.codec.machine_mut().abort(flag, turn);
        self.inputs = Vec::new();
    }

    /// Whether to read from that side. A closing connection reads the client only to discard.
    pub(crate) fn wants_data(&self, from: Side) -> bool {
        let Shared {
            outputs, effects, ..
        } = &self.shared;
        match self.shared.hears(from) {
            true => !effects.must_yield() && self.codec.machine().wants_data(from, outputs),
            false => from == Side::Client,
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        (self.codec.machine().deadline()).filter(|_| !self.shared.outputs.is_closing())
    }

    /// Gives up the memory that it can, and returns how much its buffers still hold.
    pub(crate) fn shrink(&mut self) -> usize {
        let inputs: usize = self.inputs.iter().map(Input::capacity).sum();
        inputs + self.shared.outputs.shrink() + self.codec.machine().held_bytes()
    }

    /// Offers what is held, and then each FIN, for as long as that gets the machine further.
    #[inline]
    fn offer_inputs(&mut self, now: Now) -> Result<(), Error> {
        while !self.inputs.is_empty() && self.offer_once(now)? {}
        Ok(())
    }

    /// Returns whether anything came of it.
    fn offer_once(&mut self, now: Now) -> Result<bool, Error> {
        let mut has_advanced = false;
        for index in 0..self.inputs.len() {
            let input = &mut self.inputs[index];
            let (machine, side) = (self.codec.machine_mut(), input.side);
            let is_open = |shared: &Shared| shared.hears(side) && !shared.effects.must_yield();
            if !input.unused().is_empty() && is_open(&self.shared) {
                let used = machine.handle_data(side, input.unused(), &mut self.shared.turn(now))?;
                input.advance(used);
                has_advanced |= used > 0;
            }
            if self.choose_codec(now)? {
                return Ok(true);
            }
        }
        let is_due =
            |input: &&mut Input| input.end == End::Arrived && self.shared.hears(input.side);
        if !has_advanced
            && !self.shared.effects.must_yield()
            && let Some(input) = self.inputs.iter_mut().find(is_due)
        {
            input.end = End::Reported;
            let turn = &mut self.shared.turn(now);
            self.codec
                .machine_mut()
                .handle_event(Event::Ended(input.side), turn)?;
            self.choose_codec(now)?;
            has_advanced = true;
        }
        self.inputs.retain(|input| {
            self.shared.hears(input.side)
                && (input.end == End::Arrived || !input.unused().is_empty())
        });
        Ok(has_advanced)
    }

    /// Replaces the sniffer once it has an answer, and says whether it has just done so.
    #[inline]
    fn choose_codec(&mut self, now: Now) -> Result<bool, Error> {
        match &mut self.codec {
            Codec::Sniffing(Sniffer { found, .. }) => match found.take() {
                Some(protocol) => self.start_codec(protocol, now).map(|()| true),
                None => Ok(false),
            },
            _ => Ok(false),
        }
    }

    fn start_codec(&mut self, protocol: Protocol, now: Now) -> Result<(), Error> {
        debug!(target: "http", ?protocol, "protocol detected");
        let turn = &mut self.shared.turn(now);
        // Without an HTTP rule for the port, only the server name was wanted.
        let has_http_rules = turn
            .chain
            .engine
            .inspects(turn.chain.info.destination.port());
        self.codec = match protocol {
            Protocol::Http1 if has_http_rules => Codec::Http1(h1::Connection::new().into()),
            Protocol::Http2 if has_http_rules => Codec::Http2(h2::Connection::new(turn).into()),
            _ => Codec::Opaque(Opaque::authorize(protocol, turn.chain, self.is_observed)?.into()),
        };
        for input in self.inputs.iter_mut().filter(|it| it.end == End::Reported) {
            input.end = End::Arrived;
        }
        match self.is_draining {
            true => self.codec.machine_mut().handle_event(Event::Drain, turn),
            false => Ok(()),
        }
    }

    fn input(&mut self, side: Side) -> &mut Input {
        let found = self.inputs.iter().position(|input| input.side == side);
        let index = found.unwrap_or_else(|| {
            let index = if side == Side::Client {
                0
            } else {
                self.inputs.len()
            };
            self.inputs.insert(index, Input::new(side));
            index
        });
        &mut self.inputs[index]
    }
}

impl Codec {
    fn machine(&self) -> &dyn Machine {
        match self {
            Self::Sniffing(machine) => machine,
            Self::Opaque(machine) => &**machine,
            Self::Http1(machine) => &**machine,
            Self::Http2(machine) => &**machine,
        }
    }

    fn machine_mut(&mut self) -> &mut dyn Machine {
        match self {
            Self::Sniffing(machine) => machine,
            Self::Opaque(machine) => &mut **machine,
            Self::Http1(machine) => &mut **machine,
            Self::Http2(machine) => &mut **machine,
        }
    }
}

impl Shared {
    fn turn(&mut self, now: Now) -> Turn<'_> {
        Turn {
            chain: &mut self.chain,
            outputs: &mut self.outputs,
            now,
            hits: &self.hits,
            effects: &mut self.effects,
        }
    }

    /// Whether the machine is still told what that side does.
    fn hears(&self, side: Side) -> bool {
        self.outputs
            .get(side)
            .is_some_and(|output| output.then != Then::Close)
    }
}

/// What another process needs of a [`ConnectionManager`]. It brings its own policy.
#[derive(Clone)]
pub(crate) struct SavedManager {
    codec: Codec,
    inputs: Vec<Input>,
    outputs: Outputs,
    last_request: RequestId,
    is_draining: bool,
}

codec! {
    struct SavedManager { codec, inputs, outputs, last_request, is_draining } check |it| {
        let mut earlier = it.inputs.iter().enumerate();
        earlier.all(|(index, input)| it.inputs[..index].iter().all(|other| other.side != input.side))
    }
}

codec! { enum Codec { Sniffing(sniffer), Opaque(opaque), Http1(http1), Http2(http2) } }

impl SavedManager {
    /// Whether an open request has a token for which `engine` has no keys.
    pub(crate) fn needs_other_keys(&self, engine: &Engine) -> bool {
        let needs = |request: &RequestState| {
            SCRATCH.with_borrow_mut(|scratch| engine.lacks_keys_for(request.head(), scratch))
        };
        match &self.codec {
            Codec::Sniffing(_) | Codec::Opaque(_) => false,
            Codec::Http1(http1) => http1.open_request().is_some_and(needs),
            Codec::Http2(http2) => http2.open_requests().any(needs),
        }
    }

    /// Whether it has a connection to the application by this number.
    pub(crate) fn has_upstream(&self, id: UpstreamId) -> bool {
        self.outputs.get(Side::Upstream(id)).is_some()
    }
}

impl ConnectionManager {
    #[cold]
    pub(crate) fn save(&self) -> SavedManager {
        let Self {
            codec,
            inputs,
            shared:
                Shared {
                    chain,
                    outputs,
                    effects: _,
                    hits: _,
                },
            is_draining,
            is_observed: _,
        } = self;
        SavedManager {
            codec: codec.clone(),
            inputs: inputs.clone(),
            outputs: outputs.clone(),
            last_request: chain.last_request,
            is_draining: *is_draining,
        }
    }

    /// Takes on the state of `saved`. Nothing may be relayed before [`Self::resume`].
    #[cold]
    pub(crate) fn restore(&mut self, saved: SavedManager) {
        (self.codec, self.inputs) = (saved.codec, saved.inputs);
        (self.shared.outputs, self.is_draining) = (saved.outputs, saved.is_draining);
        self.shared.chain.last_request = saved.last_request;
    }

    /// Checks a restored connection under our own policy, and makes its calls again.
    #[cold]
    pub(crate) fn resume(&mut self, now: Now) -> Result<(), Error> {
        let waiting = match &self.codec {
            Codec::Sniffing(_) | Codec::Opaque(_) => Vec::new(),
            Codec::Http1(http1) => Vec::from_iter(http1.waiting_request()),
            Codec::Http2(http2) => http2.waiting_requests(),
        };
        self.set_policy(self.shared.chain.engine.clone(), now)?;
        (waiting.into_iter())
            .try_for_each(|id| self.handle_event(Event::Answered(id, Answer::Interrupted), now))
    }
}
