//! RequestAuthentication: finding a request's tokens, checking them, and passing on their claims.

mod algorithm;
mod authenticator;
mod cache;
mod error;
mod keys;
mod location;
mod rule;
mod signer;
mod token;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use authenticator::{Authenticator, Bearer, Check};
pub(crate) use cache::TokenCache;
pub use error::TokenError;
pub use keys::{KeySet, KeySetError};
pub(crate) use location::TokenLocation;
pub(crate) use rule::{JwtRule, Keys, trim_audience};
pub use signer::Signer;

/// Where a key set is fetched from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KeySource {
    /// A rule's `jwksUri`.
    Uri(String),
    /// The `jwks_uri` in the issuer's `/.well-known/openid-configuration`.
    Discovery {
        /// The rule's issuer, as written.
        issuer: String,
    },
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Uri(text) | Self::Discovery { issuer: text }) = self;
        f.write_str(text)
    }
}

/// A key set that the rules need and do not contain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteKeys {
    /// Where to get it.
    pub source: KeySource,
    /// How long a fetch may take: the longest `timeout` of the rules that want it.
    pub timeout: Duration,
    /// The names of the files that hold those rules.
    pub files: BTreeSet<Arc<str>>,
}

/// The key sets fetched so far.
pub type KeyStore = HashMap<KeySource, Arc<KeySet>>;
