//! Reports the requests of a connection that no enforced rule has inspected: their metrics, their
//! log lines, and the dry-run and AUDIT rules that they meet. It only sees bytes go by, so it can
//! neither hold, change nor cut them.

use std::mem;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use culvert_net::{BufferAccount, MemoryBudget, RelayLimits};
use culvert_policy::Engine;
use culvert_proto::Role;
use culvert_proto::head::Head;
use culvert_proto::observe::{Detail, Event, Parser, Stop, Turn};
use culvert_proto::sniff::Protocol;

use crate::context::ConnectionInfo;
use crate::metrics::StopReason;
use crate::pool;
use crate::scratch::SCRATCH;

/// Gives the policy that is in force.
pub type CurrentPolicy = Box<dyn Fn() -> Engine>;

/// Follows one connection.
pub struct Observer {
    pub(crate) parser: Parser,
    reporter: Reporter,
    limits: Arc<RelayLimits>,
    /// What the memory budget has been told of the parser's buffers.
    charged: usize,
}

struct Reporter {
    info: ConnectionInfo,
    policy: Option<CurrentPolicy>,
}

impl Observer {
    /// Makes an observer, which sees nothing until an [`Observed`](crate::Observed) has it. Requests
    /// go to `info`'s reporter, and with a `policy` its dry-run and AUDIT rules are reported too.
    pub fn new(
        info: ConnectionInfo,
        policy: Option<CurrentPolicy>,
        limits: Arc<RelayLimits>,
    ) -> Box<Self> {
        let detail = match &*info.reporter {
            reporter if reporter.logs_requests() => Detail::OutcomesWithHeads,
            reporter if reporter.counts_requests() => Detail::Outcomes,
            _ => Detail::Requests,
        };
        Box::new(Self {
            parser: Parser::new(detail),
            reporter: Reporter { info, policy },
            limits,
            charged: 0,
        })
    }

    /// Has it go on from where the observer of another process [stopped](crate::Observed::save).
    pub fn restore(&mut self, parser: Parser) {
        self.parser = parser;
        self.charge();
    }

    /// False once there is nothing more to see, or traffic needs the memory.
    pub(crate) fn on_data(&mut self, from: Role, bytes: &[u8], now: Instant) -> bool {
        let reason = match self.turn(now, |parser, turn| parser.handle_data(from, bytes, turn)) {
            Ok(()) if self.charge() => return true,
            Ok(()) => StopReason::Memory,
            Err(Stop::NotHttp(protocol)) => {
                self.reporter.check_opaque(protocol);
                StopReason::NotHttp
            }
            Err(Stop::Malformed) => StopReason::Malformed,
            Err(Stop::HeadTooLarge) => StopReason::HeadTooLarge,
            Err(Stop::TooManyRequests) => StopReason::TooManyRequests,
        };
        self.reporter.info.metrics.count_stop(reason);
        self.parser.stop();
        false
    }

    /// One side has sent all that it will.
    pub(crate) fn on_end(&mut self, from: Role) {
        self.turn(Instant::now(), |parser, turn| parser.handle_end(from, turn));
    }

    /// The connection is gone, by the doing of one side.
    pub(crate) fn on_close(&mut self, by: Role) {
        self.turn(Instant::now(), |parser, turn| parser.close(by, turn));
    }

    fn turn<T>(&mut self, now: Instant, call: impl FnOnce(&mut Parser, &mut Turn<'_>) -> T) -> T {
        let on_event = &mut |event: Event<'_>| match event {
            Event::Request(head) => self.reporter.check_request(head),
            Event::Complete(stats, head) => self.reporter.info.request_complete(stats, now, head),
        };
        let mut head = pool::head();
        let result = call(
            &mut self.parser,
            &mut Turn {
                now,
                head: &mut head,
                on_event,
            },
        );
        pool::recycle_head(head);
        result
    }

    /// Tells the budget what is held now. False if the budget cannot spare that.
    fn charge(&mut self) -> bool {
        let memory = &self.limits.memory;
        let wanted = self.parser.held_bytes() / BufferAccount::UNIT * BufferAccount::UNIT;
        match mem::replace(&mut self.charged, wanted) {
            before if before < wanted => memory.hold(wanted - before),
            before if before > wanted => memory.release(before - wanted),
            _ => {}
        }
        // It gives way at the first pressure, long before any traffic has to.
        wanted == 0 || memory.window() == MemoryBudget::FULL_WINDOW
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.parser.stop();
        self.charge();
    }
}

impl Reporter {
    fn check_request(&self, head: &mut Head) {
        let Some(policy) = &self.policy else { return };
        let (engine, connection) = (policy(), &self.info.connection);
        let has_id = head.contains("x-request-id");
        let verdict = SCRATCH.with_borrow_mut(|scratch| {
            engine.check_http(connection, head, SystemTime::now(), scratch)
        });
        // The id that policy gives this copy never reaches the application.
        if !has_id {
            head.remove("x-request-id");
        }
        self.info.access_log(Some(head)).audit_and_dry_run(&verdict);
    }

    fn check_opaque(&self, protocol: Protocol) {
        let Some(policy) = &self.policy else { return };
        let (engine, mut connection) = (policy(), self.info.connection.clone());
        if let (Protocol::Tls(Some(name)), None) = (protocol, &self.info.identity) {
            connection = connection.with_sni(&name);
        }
        let verdict = SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(&connection, scratch));
        self.info.access_log(None).audit_and_dry_run(&verdict);
    }
}
