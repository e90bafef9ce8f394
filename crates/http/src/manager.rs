//! Keeps a connection and its open requests under the policy in force, as Envoy's connection manager
//! keeps its streams. The wakers and channels that the [`FilterChain`] does without are here.

use std::any::Any;
use std::cell::{Cell, Ref, RefCell};
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::SystemTime;

use bytes::Bytes;
use culvert_net::waker::{park, unpark};
use culvert_net::{BufferAccount, BufferedIo};
use culvert_policy::{Connection, Engine, Traffic};
use culvert_proto::sniff::Protocol;
use futures_util::future::LocalBoxFuture;
use http::request::Parts;
use http::{Response, response};
use slab::Slab;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::error::Error;
use crate::filter::{FilterChain, Received, RequestState, Step};
use crate::local_reply::LocalReply;
use crate::scratch::SCRATCH;

/// What the parts of one inspected connection share.
pub(crate) struct ConnectionManager {
    pub(crate) account: Rc<BufferAccount>,
    filters: RefCell<FilterChain>,
    requests: RefCell<Slab<Entry>>,
    last_request_id: Cell<u32>,
    /// Set once the connection is allowed as opaque TCP, with the server name that it gave.
    opaque: RefCell<Option<Box<(Connection, Traffic)>>>,
    dial: Box<dyn Fn() -> LocalBoxFuture<'static, io::Result<TcpStream>>>,
    count_connection: Box<dyn Fn() -> io::Result<Box<dyn Any>>>,
    drain: CancellationToken,
    is_draining: Cell<bool>,
    is_observed: bool,
}

struct Entry {
    state: RequestState,
    is_revoked: bool,
    waker: Option<Waker>,
}

impl ConnectionManager {
    pub(crate) fn new(context: Context, engine: Engine, account: Rc<BufferAccount>) -> Self {
        let Context {
            info,
            dial,
            count_connection,
            drain,
            is_observed,
        } = context;
        Self {
            account,
            filters: RefCell::new(FilterChain { info, engine }),
            requests: RefCell::default(),
            last_request_id: Cell::new(0),
            opaque: RefCell::default(),
            dial,
            count_connection,
            drain,
            is_draining: Cell::new(false),
            is_observed,
        }
    }

    pub(crate) fn filters(&self) -> Ref<'_, FilterChain> {
        self.filters.borrow()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.get()
    }

    pub(crate) async fn dial(&self) -> io::Result<BufferedIo<TcpStream>> {
        Ok(BufferedIo::new((self.dial)().await?, &self.account))
    }

    pub(crate) fn count_connection(&self) -> io::Result<Box<dyn Any>> {
        (self.count_connection)()
    }

    /// Puts a request through the filters. It must then be forwarded, or else get this response.
    pub(crate) fn start_request(
        self: &Rc<Self>,
        head: &mut Parts,
        received: Received,
    ) -> Result<ActiveRequest, Response<Bytes>> {
        self.last_request_id.update(|id| id.wrapping_add(1));
        let id = self.last_request_id.get();
        let mut state = RequestState::new(id, head, received, SystemTime::now());
        let filters = self.filters();
        match filters.on_request(&mut state, head) {
            Step::Reply(reply) => Err(filters.local_reply(&state, reply)),
            Step::Forward => Ok(ActiveRequest {
                manager: self.clone(),
                key: self.requests.borrow_mut().insert(Entry {
                    state,
                    is_revoked: false,
                    waker: None,
                }),
            }),
        }
    }

    /// Whether a rule on this port tests HTTP. If none does, only the server name is wanted.
    pub(crate) fn has_http_rules(&self) -> bool {
        let FilterChain { info, engine } = &*self.filters();
        engine.inspects(info.destination.port())
    }

    /// Whether the caller may send opaque TCP that has no server name.
    pub(crate) fn allows_opaque(&self) -> bool {
        let FilterChain { info, engine } = &*self.filters();
        SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(&info.connection, scratch).is_allowed())
    }

    /// Authorizes the connection as opaque TCP, now and after every change of policy.
    pub(crate) fn authorize_opaque(&self, protocol: Protocol) -> Result<(), Error> {
        let FilterChain { info, engine } = &*self.filters();
        let mut connection = info.connection.clone();
        let is_sni_known = info.identity.is_some() || protocol != Protocol::UnreadableTls;
        // Under mesh TLS the server name is the tunnel's, as it is for a sidecar.
        match protocol {
            _ if info.identity.is_some() => {}
            Protocol::Tls(Some(name)) => connection = connection.with_sni(&name),
            Protocol::UnreadableTls if engine.reads_sni(info.destination.port()) => {
                return Err(Error::UnreadableServerName);
            }
            _ => {}
        }
        let verdict = SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(&connection, scratch));
        if !self.is_observed || !verdict.is_allowed() {
            info.access_log(None).audit_and_dry_run(&verdict);
        }
        if !verdict.is_allowed() {
            return Err(Error::Denied(verdict.to_string()));
        }
        let traffic = match self.has_http_rules() {
            true => Traffic::Opaque { is_sni_known },
            false => Traffic::Uninspected { is_sni_known },
        };
        self.opaque.replace(Some(Box::new((connection, traffic))));
        Ok(())
    }

    /// Follows policy and the drain, and returns only when the connection must be cut. It must be
    /// polled in the connection's task, and before the rest of it.
    pub(crate) async fn follow_changes(
        &self,
        mut policy: watch::Receiver<Arc<impl AsRef<Engine>>>,
    ) -> Error {
        let mut wake_ups = policy.clone();
        loop {
            // Connections are woken one by one, and a request may get here before this one's turn.
            let published = poll_fn(|_| match policy.has_changed() {
                Ok(true) => Poll::Ready(()),
                _ => Poll::Pending,
            });
            tokio::select! {
                biased;
                () = published => wake_ups.mark_unchanged(),
                Ok(()) = wake_ups.changed() => {}
                () = self.drain.cancelled(), if !self.is_draining() => {
                    self.is_draining.set(true);
                    continue;
                }
            }
            let engine = (**policy.borrow_and_update()).as_ref().clone();
            self.filters.borrow_mut().engine = engine;
            if let Err(why) = self
                .recheck_connection()
                .and_then(|()| self.recheck_requests())
            {
                return Error::Revoked(why);
            }
        }
    }

    fn recheck_connection(&self) -> Result<(), String> {
        let FilterChain { info, engine } = &*self.filters();
        let opaque = self.opaque.borrow();
        let (connection, traffic) = match opaque.as_deref() {
            Some((connection, traffic)) => (connection, *traffic),
            None => (&info.connection, Traffic::Http),
        };
        let checked =
            SCRATCH.with_borrow_mut(|scratch| engine.recheck(connection, traffic, scratch));
        checked.map_err(|verdict| verdict.to_string())
    }

    fn recheck_requests(&self) -> Result<(), String> {
        let (filters, mut requests) = (self.filters(), self.requests.borrow_mut());
        for (_, entry) in requests.iter_mut().filter(|(_, entry)| !entry.is_revoked) {
            match filters.recheck(&entry.state) {
                Ok(()) => {}
                Err(_) if entry.state.is_multiplexed() => {
                    entry.is_revoked = true;
                    unpark(&mut entry.waker);
                }
                Err(why) => return Err(why),
            }
        }
        Ok(())
    }
}

/// A request that the filters have let through. While this lives, every change of policy checks it
/// again.
pub(crate) struct ActiveRequest {
    manager: Rc<ConnectionManager>,
    key: usize,
}

impl ActiveRequest {
    pub(crate) fn on_response(&self, head: &response::Parts) -> Step {
        self.manager.filters().on_response(&self.state(), head)
    }

    pub(crate) fn local_reply(&self, reply: LocalReply) -> Response<Bytes> {
        self.manager.filters().local_reply(&self.state(), reply)
    }

    /// Ready once policy no longer allows this HTTP/2 stream.
    pub(crate) fn poll_revoked(&self, cx: &task::Context<'_>) -> Poll<()> {
        let entry = &mut self.manager.requests.borrow_mut()[self.key];
        if entry.is_revoked {
            return Poll::Ready(());
        }
        park(&mut entry.waker, cx);
        Poll::Pending
    }

    fn state(&self) -> Ref<'_, RequestState> {
        Ref::map(self.manager.requests.borrow(), |all| &all[self.key].state)
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let entry = self.manager.requests.borrow_mut().remove(self.key);
        self.manager.filters().on_end(&entry.state);
    }
}
