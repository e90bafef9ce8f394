//! Ending a run early, with a full result.

use std::io;
use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

/// A request to end a run, which any thread can make.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stop {
    /// Workers ask before every call, and the token would take a lock.
    reason: Arc<OnceLock<Reason>>,
    token: CancellationToken,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reason {
    /// By a signal, or through the REST API.
    Asked,
    /// A call had the status of `-abort-on`.
    AbortOn,
    /// The calls so far broke a threshold.
    AbortOnFail,
    /// It has not ended, and this is a copy of its figures.
    Checkpoint,
}

impl Reason {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Asked => "a stop",
            Self::AbortOn => "-abort-on",
            Self::AbortOnFail => "-abort-on-fail",
            Self::Checkpoint => "a checkpoint",
        }
    }
}

impl Stop {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// No further call starts. Those in flight get a few seconds to end.
    pub(crate) fn stop(&self) {
        self.stop_for(Reason::Asked);
    }

    /// The first reason stands.
    pub(super) fn stop_for(&self, reason: Reason) {
        let _ = self.reason.set(reason);
        self.token.cancel();
    }

    pub(super) fn reason(&self) -> Option<Reason> {
        self.reason.get().copied()
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.reason.get().is_some()
    }

    pub(super) async fn stopped(&self) {
        self.token.cancelled().await;
    }

    /// Makes SIGINT, SIGTERM and SIGHUP stop the run, from the moment that this returns.
    pub(super) fn on_signals(&self) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let told_to_stop = {
            let _context = runtime.enter();
            crate::process::told_to_stop()?
        };
        let stop = self.clone();
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(move || {
                runtime.block_on(told_to_stop);
                stop.stop();
            })?;
        Ok(())
    }
}
