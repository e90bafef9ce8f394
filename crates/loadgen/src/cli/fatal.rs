//! How the program ends: its last output, its error message and its exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Writes to standard output. A reader that has gone away is not an error.
pub(crate) fn print(text: &str) -> Result<(), Fatal> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Fatal::new(
            2,
            format!("cannot write to standard output: {error}"),
        )),
        _ => Ok(()),
    }
}

/// Why the program ends with a status other than 0. `anyhow` errors convert to status 1.
#[derive(Debug)]
pub(crate) struct Fatal {
    code: u8,
    /// Empty when the cause has been printed already.
    pub(crate) message: String,
}

impl Fatal {
    /// The status when a threshold or a comparison fails. Fortio uses only 1 and 2.
    pub(crate) const CHECK_FAILED: u8 = 3;

    pub(crate) fn new(code: u8, message: impl Display) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    /// A bad command or argument: status 1.
    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(1, format!("{message}\nRun `{} help` for usage.", program()))
    }

    /// An unknown flag, or a value that cannot be parsed: status 2.
    pub(crate) fn flag(message: impl Display) -> Self {
        Self::new(2, message)
    }

    pub(crate) fn report(self) -> ExitCode {
        if !self.message.is_empty() {
            crate::log::plain(&format!("Error: {}\n", self.message));
        }
        ExitCode::from(self.code)
    }
}

impl From<anyhow::Error> for Fatal {
    fn from(error: anyhow::Error) -> Self {
        Self::new(1, format!("{error:#}"))
    }
}

/// The name that the program was started under, which may be `fortio`.
pub(super) fn program() -> String {
    let path = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or("loadgen").to_owned()
}
