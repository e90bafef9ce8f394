//! The protocol clients. Each makes one call at a time, and never repeats one that the target may
//! have processed.

mod bulk;
mod dial;
mod echo;
pub(crate) mod grpc;
mod handshake;
mod headers;
pub(crate) mod http;
mod meter;
pub(crate) mod mongodb;
mod outcome;
mod payload;
pub(crate) mod proxy;
mod resend;
mod resolve;
mod target;
mod transport;
mod tunnel;
mod url;
mod websocket;

use std::io;

use tokio::runtime::{Builder, LocalOptions};

pub(crate) use self::dial::{ConnectionStats, Dialer, Route, SharedDialState};
pub(crate) use self::meter::{CallId, Observation, Observer};
pub use self::outcome::{Cause, Failure};
pub(crate) use self::outcome::{Marks, Outcome, Reply, StreamMarks};
pub(crate) use self::target::{Client, Protocol, Target};
pub(crate) use self::url::Url;

/// Runs `future` on this thread, where it may spawn local tasks.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .build_local(LocalOptions::default())?;
    let output = runtime.block_on(future);
    // A name lookup that timed out may still hold one of the runtime's blocking threads.
    runtime.shutdown_background();
    Ok(output)
}
