//! The calls that a request can wait for. The connection's task makes them.

use culvert_ext_authz::Check;
use culvert_policy::{KeySource, ext_authz};

/// A question whose answer a verdict needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// Does the provider of a CUSTOM policy allow this request?
    Authorize(Box<Check>),
    /// Does this source have newer keys?
    FetchKeys(KeySource),
}

/// How a [`Call`] ended, failures included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// What came of asking the provider.
    Authorized(Box<ext_authz::Answer>),
    /// Any new keys are in force, or the wait for them is over.
    KeysFetched,
    /// The process that made the call has handed the connection over, so it is to be made again.
    Interrupted,
}
