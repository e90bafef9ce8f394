//! Why a relay did not end cleanly.

use std::io;

/// Why a relay did not end cleanly in both directions.
#[derive(Debug, thiserror::Error)]
pub enum RelayError {
    /// One side was reset, or failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Memory was short, and this connection had stalled or needed more.
    #[error(transparent)]
    Shed(#[from] Shed),
}

/// A connection was cut to free its buffers.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "the reader fell behind while buffers were near their ceiling; CULVERT_MAX_BUFFERED_BYTES sets it"
)]
pub struct Shed;

/// One side had closed, and the other stayed silent too long.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the half-closed connection timed out")]
pub struct HalfClosedTimeout;
