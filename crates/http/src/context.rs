//! What the proxy tells this crate about a connection.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use culvert_identity::SpiffeId;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::Metrics;
use crate::filter::{Answer, Call};
use crate::reporter::RequestReporter;

/// The two ends of a connection, and where its verdicts are counted.
pub struct ConnectionInfo {
    /// The connection as policy sees it.
    pub connection: culvert_policy::Connection,
    /// The caller's address.
    pub source: SocketAddr,
    /// The address that the caller asked for.
    pub destination: SocketAddr,
    /// The caller's identity, or `None` for plaintext.
    pub identity: Option<SpiffeId>,
    /// The process's counters.
    pub metrics: Arc<Metrics>,
    /// Where its requests are counted.
    pub reporter: Box<dyn RequestReporter>,
}

pub(crate) type Dial = Box<dyn Fn() -> LocalBoxFuture<'static, io::Result<TcpStream>>>;
pub(crate) type CountConnection = Box<dyn Fn() -> io::Result<Box<dyn Any>>>;
pub(crate) type MakeCall = Box<dyn Fn(Call) -> LocalBoxFuture<'static, Answer>>;

/// What inspection needs from the proxy around it.
pub struct Context {
    /// The connection that is inspected.
    pub info: ConnectionInfo,
    /// Connects to the application again, as the first connection was made and with a deadline.
    pub dial: Dial,
    /// Counts a second connection to the application against the limits, until the result is dropped.
    pub count_connection: CountConnection,
    /// Makes a call that a request waits for, within a deadline. Dropping the future cancels it.
    pub call: MakeCall,
    /// Cancelled when the proxy begins to drain.
    pub drain: CancellationToken,
    /// Whether an [`Observer`](super::Observer) reports its dry-run and AUDIT rules.
    pub is_observed: bool,
}
