//! Ctrl-C and its kin, turned into an error that unwinds the study in good order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// The study was stopped by a signal.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Interrupted {
    signal: u8,
}

impl Interrupted {
    /// The status a shell would report had the signal ended the process.
    pub(crate) fn exit_status(self) -> u8 {
        128 + self.signal
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// From now on SIGINT and SIGTERM make [`check`] fail.
pub(crate) fn listen() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    Ok(())
}

pub(crate) fn check() -> Result<(), Interrupted> {
    match SIGNAL.load(Ordering::SeqCst) as u8 {
        0 => Ok(()),
        signal => Err(Interrupted { signal }),
    }
}
