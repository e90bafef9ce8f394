//! The ways in which an HTTP/1 message can be wrong.

/// Why a message cannot be passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// The first line or a header line breaks the grammar.
    #[error("malformed head")]
    Head,
    /// The head, or the set of trailers, is past its limit in bytes or in lines.
    #[error("head too large")]
    HeadTooLarge,
    /// The body is framed in two ways.
    #[error("both Content-Length and Transfer-Encoding")]
    LengthAndChunks,
    /// The length is not one decimal number.
    #[error("invalid or conflicting Content-Length")]
    Length,
    /// Recipients differ on how to read this transfer coding.
    #[error("a Transfer-Encoding other than one `chunked` on HTTP/1.1")]
    Encoding,
    /// The connection ended within the body.
    #[error("the body was left unfinished")]
    Unfinished,
    /// The chunked body breaks the grammar.
    #[error("malformed chunk")]
    Chunk,
}
