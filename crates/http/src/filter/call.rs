//! The calls that a request can wait for. The connection's task makes them.

use futures_util::future::LocalBoxFuture;

/// A question whose answer a verdict needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Call {}

/// How a [`Call`] ended, failures included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Answer {}

impl Call {
    /// Makes the call, within a deadline of its own. Dropping the future cancels it.
    pub(crate) fn run(self) -> LocalBoxFuture<'static, Answer> {
        match self {}
    }
}
