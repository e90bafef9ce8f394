//! The ways in which a peer can break HTTP/2 or our limits on it.

use super::ErrorCode;

/// Something that a peer did, for which its connection is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The connection did not begin with the preface and SETTINGS.
    #[error("it did not start with the HTTP/2 preface")]
    Preface,
    /// A frame's length is wrong for its type, or above the advertised limit.
    #[error("a frame has the wrong size")]
    FrameSize,
    /// A frame has more padding than payload.
    #[error("a frame's padding is longer than the frame")]
    Padding,
    /// A frame is on a stream where it cannot be: stream zero, or one never opened or used before.
    #[error("a frame is on the wrong stream")]
    WrongStream,
    /// A header block was interrupted, or a CONTINUATION continues nothing.
    #[error("a header block is out of order")]
    Continuation,
    /// The peer sent PUSH_PROMISE.
    #[error("it tried to push")]
    Push,
    /// A setting has a value that the protocol forbids.
    #[error("a setting has a forbidden value")]
    Setting,
    /// The connection's window was raised by zero.
    #[error("a window update is zero")]
    ZeroIncrement,
    /// The peer sent past the connection's window, or raised one of ours past 2^31 - 1.
    #[error("it broke flow control")]
    FlowControl,
    /// A header block is not valid HPACK.
    #[error("a header block cannot be decoded")]
    Compression,
    /// A header block is above the advertised limit, or in too many pieces.
    #[error("a header block is too large")]
    HeadersTooLarge,
    /// The peer used up its allowance of frames that do no useful work.
    #[error("it sent too many frames that carry nothing")]
    Flood,
    /// The peer keeps asking for answers, and does not read them.
    #[error("it does not read its answers")]
    Unread,
}

impl Violation {
    /// The code that GOAWAY gives for it.
    pub fn code(self) -> ErrorCode {
        match self {
            Self::Preface
            | Self::Padding
            | Self::WrongStream
            | Self::Continuation
            | Self::Push
            | Self::Setting
            | Self::ZeroIncrement => ErrorCode::PROTOCOL_ERROR,
            Self::FrameSize => ErrorCode::FRAME_SIZE_ERROR,
            Self::FlowControl => ErrorCode::FLOW_CONTROL_ERROR,
            Self::Compression => ErrorCode::COMPRESSION_ERROR,
            Self::HeadersTooLarge | Self::Flood | Self::Unread => ErrorCode::ENHANCE_YOUR_CALM,
        }
    }
}
