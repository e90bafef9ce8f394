//! Keeps a connection and its open requests under the policy in force, as Envoy's connection manager
//! keeps its streams. The wakers and channels that the [`FilterChain`] does without are here.

use std::any::Any;
use std::cell::{Cell, Ref, RefCell, RefMut};
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use bytes::Bytes;
use culvert_net::waker::{park, unpark};
use culvert_net::{BufferAccount, BufferedIo};
use culvert_policy::{Connection, Engine, Traffic};
use culvert_proto::head::Head;
use culvert_proto::sniff::Protocol;
use futures_util::future::LocalBoxFuture;
use http::request::Parts;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, Version, response,
};
use slab::Slab;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::error::Error;
use crate::filter::{FilterChain, RequestState, Step};
use crate::local_reply::LocalReply;
use crate::now::Now;
use crate::scratch::SCRATCH;

/// What the parts of one inspected connection share.
pub(crate) struct ConnectionManager {
    pub(crate) account: Rc<BufferAccount>,
    filters: RefCell<FilterChain>,
    requests: RefCell<Slab<Entry>>,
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
            filters: RefCell::new(FilterChain::new(info, engine)),
            requests: RefCell::default(),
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
        has_body: bool,
    ) -> Result<ActiveRequest, Response<Bytes>> {
        let (mut state, mut judged) = (self.start(head, has_body), Head::default());
        let step = self.filters().on_request(&mut state, &mut judged);
        match step {
            Step::Reply(reply) => Err(self.end_with(state, reply)),
            Step::Wait(_) => Err(self.end_with(state, LocalReply::UNAVAILABLE)),
            Step::Forward if copy_into(&judged, head).is_none() => {
                Err(self.end_with(state, LocalReply::BAD_REQUEST))
            }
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

    pub(crate) fn refuse(&self, head: &Parts, reply: LocalReply) -> Response<Bytes> {
        self.end_with(self.start(head, false), reply)
    }

    pub(crate) fn on_request_trailers(&self, trailers: &mut HeaderMap) {
        let mut head = to_head(trailers);
        self.filters().on_request_trailers(&mut head);
        *trailers = to_map(&head);
    }

    fn start(&self, head: &Parts, has_body: bool) -> RequestState {
        let head = Request::from_parts(head.clone(), ()).into();
        self.filters.borrow_mut().start(head, has_body, Now::read())
    }

    fn end_with(&self, mut state: RequestState, reply: LocalReply) -> Response<Bytes> {
        let response = self.local_reply(&mut state, reply);
        self.filters.borrow_mut().on_end(state, Now::read());
        response
    }

    fn local_reply(&self, state: &mut RequestState, reply: LocalReply) -> Response<Bytes> {
        let mut head = Head::default();
        let mut response = Response::new(self.filters().local_reply(state, reply, &mut head));
        *response.status_mut() = StatusCode::from_u16(head.status).unwrap_or_default();
        *response.headers_mut() = to_map(&head);
        response
    }

    /// Whether a rule on this port tests HTTP. If none does, only the server name is wanted.
    pub(crate) fn has_http_rules(&self) -> bool {
        let FilterChain { info, engine, .. } = &*self.filters();
        engine.inspects(info.destination.port())
    }

    /// Whether the caller may send opaque TCP that has no server name.
    pub(crate) fn allows_opaque(&self) -> bool {
        let FilterChain { info, engine, .. } = &*self.filters();
        SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(&info.connection, scratch).is_allowed())
    }

    /// Authorizes the connection as opaque TCP, now and after every change of policy.
    pub(crate) fn authorize_opaque(&self, protocol: Protocol) -> Result<(), Error> {
        let FilterChain { info, engine, .. } = &*self.filters();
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
        let FilterChain { info, engine, .. } = &*self.filters();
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
                Err(_) if entry.state.head().version == Version::HTTP_2 => {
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
    pub(crate) fn on_response(&self, parts: &response::Parts) -> Result<(), LocalReply> {
        let mut head = to_head(&parts.headers);
        head.status = parts.status.as_u16();
        self.manager
            .filters()
            .on_response(&mut self.state(), &mut head)
    }

    pub(crate) fn local_reply(&self, reply: LocalReply) -> Response<Bytes> {
        self.manager.local_reply(&mut self.state(), reply)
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

    fn state(&self) -> RefMut<'_, RequestState> {
        RefMut::map(self.manager.requests.borrow_mut(), |all| {
            &mut all[self.key].state
        })
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let entry = self.manager.requests.borrow_mut().remove(self.key);
        self.manager
            .filters
            .borrow_mut()
            .on_end(entry.state, Now::read());
    }
}

fn to_head(fields: &HeaderMap) -> Head {
    let mut head = Head::default();
    for (name, value) in fields {
        let _ = head.append(name.as_ref(), value.as_bytes());
    }
    head
}

fn to_map(head: &Head) -> HeaderMap {
    let fields = head.fields().filter_map(|field| {
        let mut value = HeaderValue::from_bytes(field.value).ok()?;
        value.set_sensitive(field.is_sensitive);
        Some((HeaderName::from_bytes(field.name).ok()?, value))
    });
    fields.collect()
}

fn copy_into(head: &Head, parts: &mut Parts) -> Option<()> {
    let mut uri = Uri::builder().path_and_query(head.target());
    if let Some(authority) = head.authority() {
        uri = uri
            .scheme(head.scheme().unwrap_or(b"http"))
            .authority(authority);
    }
    (parts.uri, parts.headers) = (uri.build().ok()?, to_map(head));
    Some(())
}
