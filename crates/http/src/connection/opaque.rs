//! Relays a connection that is not HTTP, under the verdict for TCP.

use std::io;
use std::time::Instant;

use culvert_codec::codec;
use culvert_policy::{Connection, Traffic};
use culvert_proto::sniff::{Protocol, SmugglingGuard};
use culvert_proto::stats::ResponseFlag;

use crate::filter::FilterChain;
use crate::machine::{Event, FIRST_UPSTREAM, Machine, Outputs, Side, Turn};
use crate::scratch::SCRATCH;
use crate::{Error, limits};

const UPSTREAM: Side = Side::Upstream(FIRST_UPSTREAM);

#[derive(Clone)]
pub(crate) struct Opaque {
    /// With the server name that the client gave.
    pub(crate) connection: Connection,
    pub(crate) traffic: Traffic,
    /// Present where the port has HTTP rules.
    guard: Option<SmugglingGuard>,
    /// Until when a line that is like a request waits for the application to show what it speaks.
    holds_until: Option<Instant>,
    has_client_ended: bool,
}

impl Opaque {
    /// Asks for the verdict. With `is_observed`, another reports the dry-run and AUDIT rules.
    pub(crate) fn authorize(
        protocol: Protocol,
        chain: &FilterChain,
        is_observed: bool,
    ) -> Result<Self, Error> {
        let FilterChain { info, engine, .. } = chain;
        let (mut connection, port) = (info.connection.clone(), info.destination.port());
        let is_sni_known = info.identity.is_some() || protocol != Protocol::UnreadableTls;
        // Under mesh TLS the server name is the tunnel's, as it is for a sidecar.
        match protocol {
            _ if info.identity.is_some() => {}
            Protocol::Tls(Some(name)) => connection = connection.with_sni(&name),
            Protocol::UnreadableTls if engine.reads_sni(port) => {
                return Err(Error::UnreadableServerName);
            }
            _ => {}
        }
        let verdict = SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(&connection, scratch));
        if !is_observed || !verdict.is_allowed() {
            info.access_log(None).audit_and_dry_run(&verdict);
        }
        if !verdict.is_allowed() {
            return Err(Error::Denied(verdict.to_string()));
        }
        let has_http_rules = engine.inspects(port);
        Ok(Self {
            connection,
            traffic: match has_http_rules {
                true => Traffic::Opaque { is_sni_known },
                false => Traffic::Uninspected { is_sni_known },
            },
            guard: has_http_rules.then(SmugglingGuard::default),
            holds_until: None,
            has_client_ended: false,
        })
    }

    /// How many of the client's bytes may pass now.
    fn admit(&mut self, bytes: &[u8], now: Instant) -> Result<usize, Error> {
        let admitted = match &mut self.guard {
            Some(guard) => guard.admit(bytes).ok_or(Error::HttpInOpaqueFlow)?,
            None => bytes.len(),
        };
        self.holds_until =
            (admitted < bytes.len()).then(|| self.holds_until.unwrap_or(now + limits::SNIFF_TIME));
        Ok(admitted)
    }

    fn pass_on_end(&self, turn: &mut Turn<'_>) {
        if self.has_client_ended && self.holds_until.is_none() {
            turn.outputs.finish(UPSTREAM);
        }
    }
}

impl Machine for Opaque {
    fn handle_data(
        &mut self,
        from: Side,
        bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<usize, Error> {
        let (to, used) = match from {
            Side::Client => (UPSTREAM, self.admit(bytes, turn.now.instant)?),
            Side::Upstream(_) => {
                self.guard
                    .iter_mut()
                    .for_each(|it| it.on_server_data(bytes));
                (Side::Client, bytes.len())
            }
        };
        turn.outputs.to(to).extend_from_slice(&bytes[..used]);
        self.pass_on_end(turn);
        Ok(used)
    }

    fn handle_event(&mut self, event: Event, turn: &mut Turn<'_>) -> Result<(), Error> {
        match event {
            Event::Ended(Side::Client) => {
                self.has_client_ended = true;
                self.pass_on_end(turn);
            }
            Event::Ended(Side::Upstream(_)) => turn.outputs.finish(Side::Client),
            Event::UpstreamFailed(_, kind) => return Err(io::Error::from(kind).into()),
            Event::Timeout if self.holds_until.is_some_and(|at| at <= turn.now.instant) => {
                return Err(Error::HttpInOpaqueFlow);
            }
            _ => {}
        }
        Ok(())
    }

    fn wants_data(&self, from: Side, outputs: &Outputs) -> bool {
        match from {
            Side::Client => self.holds_until.is_none() && outputs.backlog(UPSTREAM) == 0,
            Side::Upstream(_) => outputs.backlog(Side::Client) == 0,
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.holds_until
    }

    fn held_bytes(&self) -> usize {
        0
    }

    fn abort(&mut self, _: ResponseFlag, _: &mut Turn<'_>) {}
}

codec! { struct Opaque { connection, traffic, guard, holds_until, has_client_ended } }
