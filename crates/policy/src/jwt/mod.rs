//! RequestAuthentication: finding a request's tokens, checking them, and passing on their claims.

mod authenticator;
mod cache;
mod keys;
mod place;
mod rule;
mod token;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use authenticator::{Authenticator, Bearer, Check};
pub(crate) use cache::TokenCache;
pub use keys::{KeySet, KeySetError};
pub(crate) use place::Place;
pub(crate) use rule::{JwtRule, Keys, trim_audience};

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
}

/// The key sets fetched so far.
pub type KeyStore = HashMap<KeySource, Arc<KeySet>>;

/// Why a token was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    /// It is not a JWT, uses an unknown algorithm, or has a registered claim of the wrong type.
    #[error("the token is not a well-formed JWT")]
    Malformed,
    /// No rule that looks in its place has its issuer.
    #[error("no JWT rule has the token's issuer")]
    Issuer,
    /// Its `exp` has passed.
    #[error("the token has expired")]
    Expired,
    /// Its `nbf` has not come.
    #[error("the token is not valid yet")]
    NotYetValid,
    /// It has none of the rule's audiences. Alone among these, this is a 403.
    #[error("the token is for another audience")]
    Audience,
    /// The issuer's key set has not been fetched.
    #[error("the keys of the token's issuer have not been fetched")]
    NoKeys,
    /// No key has its `kid` and `alg`.
    #[error("none of the issuer's keys has the token's kid and alg")]
    UnknownKey,
    /// No key verifies it.
    #[error("the token's signature is wrong")]
    Signature,
}

impl TokenError {
    pub(crate) fn client_message(self) -> &'static str {
        match self {
            Self::Malformed => {
                "Jwt is not in the form of Header.Payload.Signature with two dots and 3 sections"
            }
            Self::Issuer => "Jwt issuer is not configured",
            Self::Expired => "Jwt is expired",
            Self::NotYetValid => "Jwt not yet valid",
            Self::Audience => "Audiences in Jwt are not allowed",
            Self::NoKeys => "Jwks remote fetch is failed",
            Self::UnknownKey => "Jwks doesn't have key to match kid or alg from Jwt",
            Self::Signature => "Jwt verification fails",
        }
    }
}
