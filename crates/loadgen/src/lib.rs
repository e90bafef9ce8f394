//! A Fortio-compatible load generator and echo server, on HdrHistogram.
//!
//! The program is [`main`]. The parsers of target files and of what a target sends are public too, for the fuzzers.

#[macro_use]
mod log;

mod app;
mod cli;
mod client;
mod clock;
mod curl;
mod destination;
mod grpc;
mod grpcping;
mod input;
mod load;
pub mod mix;
mod process;
mod server;
mod tls;
mod tools;

pub use self::app::main;
pub use self::client::http::parser as http1;
pub use self::client::http::sse;
pub use self::client::mongodb::bson;
pub use self::client::{Cause, Failure};
pub use self::grpc::{Deframer, Status, frame};

/// What `version` prints, and results record.
const VERSION: &str = env!("CARGO_PKG_VERSION");
