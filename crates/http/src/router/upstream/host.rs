//! How a connection to an endpoint is made.

use std::any::Any;
use std::fmt::Display;
use std::rc::Rc;

use culvert_net::Io;
use futures_util::future::LocalBoxFuture;

/// One endpoint, as the proxy knows it. `Display` names it in logs.
pub trait Host: Display + 'static {
    /// Connects to it, within a deadline.
    fn dial(&self) -> LocalBoxFuture<'static, Result<Transport, DialError>>;
}

/// Why there is no connection to an endpoint.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct DialError {
    /// For the log.
    pub message: Rc<str>,
    /// Whether the proxy is at a limit of its own, which says nothing about the endpoint.
    pub is_overload: bool,
}

/// An open connection to an endpoint.
pub struct Transport {
    /// Its bytes.
    pub io: Box<dyn Io>,
    /// Kept for as long as the connection is.
    pub permit: Box<dyn Any>,
}
