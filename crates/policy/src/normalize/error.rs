//! The requests that are refused before any rule is asked.

/// Why a request cannot be authorized safely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequest {
    /// The target is `*`, an authority alone, or too long once escaped.
    #[error("the request target is not a usable path")]
    Target,
    /// An application might end the path there.
    #[error("the path contains %00")]
    NulInPath,
    /// An application might take `post` for `POST`.
    #[error("the method is not in upper case")]
    Method,
    /// There is no host, more than one, or one that is not a host and port.
    #[error("the request does not have exactly one valid host")]
    Host,
    /// Removing the header would change where the request goes, or whom it seems to come from.
    #[error("the Connection header names a header that must stay")]
    ConnectionHeader,
    /// Far more than any HTTP server accepts.
    #[error("the request has too many headers")]
    TooManyHeaders,
}
