//! Byte streams, the relay between two of them, and the limits that connections share.
//!
//! Everything here stays on the thread that made it, but for the counts in [`RelayLimits`] and
//! [`Quota`]. This crate knows nothing of TLS, HTTP or the mesh.

mod account;
mod addr;
mod buffered;
mod error;
mod io;
mod limits;
mod memory;
mod pipe;
mod quota;
mod relay;
mod splice;
mod tasks;
mod throttle;
pub mod waker;

pub use account::{BufferAccount, Charge};
pub use addr::{ClientAddr, OrigDstAddr};
pub use buffered::{BufferedIo, SavedSide, Side};
pub use error::{HalfClosedTimeout, RelayError, Shed};
pub use io::Io;
pub use limits::{Limit, LimitHits, RelayLimits};
pub use memory::MemoryBudget;
pub use pipe::Pipe;
pub use quota::Quota;
pub use relay::{Relay, poll_relay, relay};
pub use splice::{SPLICE_THRESHOLD, Spliced, splice};
pub use tasks::Tasks;
pub use throttle::Throttle;
