//! Enforces HTTP and JWT rules on a connection to the local application.
//!
//! The first bytes decide how a connection is treated. HTTP/1 and HTTP/2 are parsed, and every
//! request is checked and written anew, so the application reads only what policy saw. Anything else
//! gets the verdict for opaque TCP, and is watched in case it turns out to be HTTP after all.
//!
//! Start at [`serve`]. It hands HTTP to the driver in `h1` or `h2`, and both put each request through
//! the one chain in `filter`.
//!
//! Every way out but an orderly end resets both sides, dropping the future included.

mod access_log;
mod context;
mod error;
#[allow(dead_code, reason = "the protocols have yet to move to it")]
mod filter;
mod h1;
mod h2;
mod limits;
mod local_reply;
#[allow(
    dead_code,
    unused_imports,
    reason = "the protocols have yet to move to it"
)]
mod machine;
mod manager;
mod metrics;
mod now;
mod observer;
#[allow(dead_code, reason = "the protocols have yet to move to it")]
mod outputs;
#[allow(dead_code, reason = "the protocols have yet to move to it")]
mod pool;
mod scratch;
mod serve;

pub use self::context::{ConnectionInfo, Context};
pub use self::error::Error;
pub use self::metrics::Metrics;
pub use self::observer::{Observed, Observer};
pub use self::serve::serve;
