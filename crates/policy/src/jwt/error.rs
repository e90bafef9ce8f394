//! Why a token is refused, and what its bearer is told.

/// Why a token was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    /// It is not a JWT, uses an unknown algorithm, or has a registered claim of the wrong type.
    #[error("the token is not a well-formed JWT")]
    Malformed,
    /// No rule that looks in its location has its issuer.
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
