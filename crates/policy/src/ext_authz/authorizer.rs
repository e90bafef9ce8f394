//! The provider of one workload.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::provider::{Provider, Providers};

/// Whom a workload's CUSTOM policies ask.
pub(crate) enum Authorizer {
    Ready(Arc<Provider>),
    /// Nobody, for this reason, so what they match is denied.
    Unusable(String),
    /// The engine is a tool's, which has not been told of the mesh's providers.
    Unknown,
}

impl Authorizer {
    /// `None` if no provider is `named`.
    pub(crate) fn choose(mut named: BTreeSet<&str>, providers: Option<&Providers>) -> Option<Self> {
        let name = named.pop_first()?;
        Some(match (named.first(), providers.map(|all| all.find(name))) {
            // As in Istio.
            (Some(other), _) => Self::Unusable(format!(
                "a workload can have one provider, and its policies name {name:?} and {other:?}"
            )),
            (None, Some(Ok(provider))) => Self::Ready(provider.clone()),
            (None, Some(Err(why))) => Self::Unusable(why),
            (None, None) => Self::Unknown,
        })
    }
}
