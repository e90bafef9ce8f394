//! What the requests of one caller's connection share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Waker};

use culvert_net::{BufferAccount, RelayLimits, waker};
use culvert_policy::Engine;
use culvert_routes::{RouteTable, ServicePort};
use futures_util::stream::LocalBoxStream;
use slab::Slab;
use tokio_util::sync::CancellationToken;

use super::cluster::Cluster;
use super::upstream::Host;
use crate::context::MakeCall;
use crate::filter::FilterChain;
use crate::{ConnectionInfo, RequestReporter};

/// What routing needs from the proxy around it.
pub struct Context<R> {
    /// The connection. Its reporter gets the requests that go to no endpoint.
    pub info: ConnectionInfo,
    /// Finds endpoints.
    pub resolver: R,
    /// The host of a request that names none, as HTTP/1.0 may.
    pub default_host: String,
    /// The configuration that the connection was admitted under.
    pub config: Config,
    /// Each later one. After a `None`, the connection drains.
    pub updates: LocalBoxStream<'static, Option<Config>>,
    /// Makes a call that a request waits for, within a deadline. Dropping the future cancels it.
    pub call: MakeCall,
    /// Cancelled when the proxy begins to drain.
    pub drain: CancellationToken,
    /// The caller's share of memory.
    pub limits: Arc<RelayLimits>,
}

/// The policy and the routes of what a caller has dialled.
pub struct Config {
    /// Judges each request.
    pub engine: Engine,
    /// With none, every request goes to what the caller dialled.
    pub routes: Option<Arc<RouteTable>>,
}

/// The mesh, as one connection's requests need it.
pub trait Resolver: 'static {
    /// What it knows of an endpoint.
    type Host: Host;

    /// The endpoints of a route's `backend`, or with none those of what the caller dialled.
    fn cluster(&self, backend: Option<&ServicePort>)
    -> Result<Rc<Cluster<Self::Host>>, Unroutable>;

    /// Where the connection's requests to `host` are counted.
    fn reporter(&self, host: &Self::Host) -> Rc<dyn RequestReporter>;
}

/// Why a backend gets no requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unroutable {
    /// The route is at fault.
    #[error("the mesh has no such service and port")]
    Unknown,
    /// The waypoint would have to start TLS.
    #[error("its DestinationRule or BackendTLSPolicy asks for TLS, which is not supported")]
    NeedsTls,
}

pub(super) struct Connection<R> {
    pub(super) chain: RefCell<FilterChain>,
    pub(super) routes: RefCell<Option<Arc<RouteTable>>>,
    pub(super) resolver: R,
    pub(super) default_host: String,
    pub(super) call: MakeCall,
    pub(super) account: Rc<BufferAccount>,
    pub(super) is_draining: Cell<bool>,
    /// Rises with each update.
    version: Cell<u64>,
    /// The tasks of the open requests, which an update wakes.
    open: RefCell<Slab<Option<Waker>>>,
}

/// One open request's notice of updates.
pub(super) struct Subscription<'a, R> {
    connection: &'a Connection<R>,
    key: usize,
    version: u64,
}

impl<R> Connection<R> {
    /// Also gives back what its task has to follow.
    pub(super) fn new(
        context: Context<R>,
    ) -> (
        Self,
        LocalBoxStream<'static, Option<Config>>,
        CancellationToken,
    ) {
        let connection = Self {
            chain: FilterChain::new(context.info, context.config.engine).into(),
            routes: context.config.routes.into(),
            resolver: context.resolver,
            default_host: context.default_host,
            call: context.call,
            account: BufferAccount::new(context.limits),
            is_draining: Cell::new(false),
            version: Cell::new(0),
            open: RefCell::default(),
        };
        (connection, context.updates, context.drain)
    }

    pub(super) fn update(&self, config: Config) {
        self.chain.borrow_mut().engine = config.engine;
        self.routes.replace(config.routes);
        self.version.update(|version| version + 1);
        (self.open.borrow_mut().iter_mut()).for_each(|(_, task)| waker::unpark(task));
    }

    pub(super) fn subscribe(&self) -> Subscription<'_, R> {
        Subscription {
            connection: self,
            key: self.open.borrow_mut().insert(None),
            version: self.version.get(),
        }
    }
}

impl<R> Subscription<'_, R> {
    /// Whether there has been an update since the last call. The next one wakes this task.
    pub(super) fn has_changed(&mut self, cx: &task::Context<'_>) -> bool {
        waker::park(&mut self.connection.open.borrow_mut()[self.key], cx);
        let version = self.connection.version.get();
        std::mem::replace(&mut self.version, version) != version
    }
}

impl<R> Drop for Subscription<'_, R> {
    fn drop(&mut self) {
        self.connection.open.borrow_mut().remove(self.key);
    }
}
