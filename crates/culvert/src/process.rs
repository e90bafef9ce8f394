//! Setting up a long-running process: its runtime, its signals and its limits.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

/// A runtime that has no threads but those it needs for a blocking call.
pub(crate) struct MainThread(Runtime);

impl MainThread {
    pub(crate) fn new() -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(16)
            .on_thread_start(culvert_control::lower_priority)
            .thread_keep_alive(Duration::from_secs(1))
            .build();
        runtime.map(Self).context("cannot start the runtime")
    }

    /// From this call on, that signal does not end the process.
    pub(crate) fn catch(&self, kind: SignalKind) -> Result<Signal> {
        let _context = self.0.enter();
        signal(kind).context("cannot handle signals")
    }

    pub(crate) fn run(self, future: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = self.0.block_on(future);
        // A policy that is being compiled must not hold up the exit.
        self.0.shutdown_background();
        outcome
    }
}

/// SIGTERM and SIGINT.
pub(crate) struct Signals(Signal, Signal);

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot handle signals");
        Ok(Self(
            listen(SignalKind::terminate())?,
            listen(SignalKind::interrupt())?,
        ))
    }

    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// The usual soft limit of 1,024 would be reached at about as many connections.
pub(crate) fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    ) {
        warn!(target: "startup", %error, limit = limit.current, "cannot raise the limit on open files");
    }
}

/// Has the kernel make room for many descriptors now. Each time that their table doubles, every
/// thread that opens one waits for an RCU grace period, which takes several ticks.
pub(crate) fn grow_descriptor_table() {
    const ROOM: u64 = 65_536;
    let room = getrlimit(Resource::Nofile)
        .current
        .unwrap_or(ROOM)
        .min(ROOM);
    // Only speed depends on it.
    let _ = fcntl_dupfd_cloexec(std::io::stderr(), room as i32 - 1);
}
