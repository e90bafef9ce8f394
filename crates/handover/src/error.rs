//! Why a channel closed.

use std::io;

use culvert_codec::DecodeError;

/// Why a step of a hand-over failed. The channel is closed by then.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The other process is stopped, or has no CPU.
    #[error("the other process did not answer in time")]
    Timeout,
    /// It has died or withdrawn.
    #[error("the other process hung up")]
    HungUp,
    /// It gave this reason.
    #[error("the other process refused: {0}")]
    Refused(String),
    /// It runs as this user and group, which are not ours.
    #[error("the other process runs as {0}:{1}, and this one does not")]
    OtherUser(u32, u32),
    /// It did not prove the workload's identity, or did not accept our proof.
    #[error("the workload's identity was not proved: {0}")]
    Proof(String),
    /// The process that proved the identity is not the one that listens where we connected.
    #[error("another process stands between this one and its successor")]
    Relayed,
    /// Its message cannot be read.
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// Its message makes no sense here.
    #[error("the other process sent {0}")]
    Protocol(&'static str),
    /// A system call failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            TimedOut => Self::Timeout,
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::HungUp,
            _ => match error.downcast::<rustls::Error>() {
                Ok(error) => error.into(),
                Err(error) => Self::Io(error),
            },
        }
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        Self::Proof(error.to_string())
    }
}
