//! Enforces HTTP and JWT rules on a connection to the local application.
//!
//! The first bytes decide how a connection is treated. HTTP/1 and HTTP/2 are parsed, and every
//! request is checked and written anew, so the application reads only what policy saw. Anything else
//! gets the verdict for opaque TCP, and is watched in case it turns out to be HTTP after all.
//!
//! Start at [`inspect`]. Its `driver` has the sockets, and feeds a `connection` that is plain data.
//! That hands HTTP to the machine in `h1` or `h2`, and both put each request through the one chain in
//! `filter`.
//!
//! A waypoint has no one application, so its connections go to [`router`], which uses the same chain.
//!
//! Every way out but an orderly end resets both sides, dropping the future included.

mod access_log;
mod connection;
mod context;
mod driver;
mod error;
mod filter;
mod h1;
mod h2;
mod limits;
mod local_reply;
mod machine;
mod metrics;
mod now;
mod observed;
mod observer;
mod outputs;
mod pool;
mod reporter;
pub mod router;
mod scratch;
mod sharded_counter;
mod simulation;
mod trace_id;

pub use self::context::{ConnectionInfo, Context};
pub use self::driver::{Application, HttpIo, SavedInspection, Serve, inspect, serve};
pub use self::error::Error;
pub use self::filter::{Answer, Call, filter_before_policy};
pub use self::metrics::Metrics;
pub use self::observed::Observed;
pub use self::observer::{CurrentPolicy, Observer};
pub use self::reporter::{Names, RequestReporter};
pub use self::simulation::{Received, Simulation};
