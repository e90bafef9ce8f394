//! Logging in Fortio's form: JSON lines on standard error, or plain lines on a terminal.

use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;
use serde_json::Value;

/// Logs a line: `log!(Warning, "lost {n}")`, or with fields, `log!(Info, {"url": url}, "Starting")`.
macro_rules! log {
    ($level:ident, {$($key:literal: $value:expr),* $(,)?}, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::write(
                $crate::log::Level::$level,
                format_args!($($message)+),
                &[$(($key, serde_json::json!($value))),*],
            );
        }
    };
    ($level:ident, $($message:tt)+) => {
        log!($level, {}, $($message)+)
    };
}

/// Fortio's levels. They also decide how much of the report is printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Level {
    Debug,
    Verbose,
    Info,
    Warning,
    Error,
    Critical,
    Fatal,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogFlags {
    /// One of Debug, Verbose, Info, Warning, Error, Critical and Fatal
    #[arg(long, value_name = "level", default_value = "Info", ignore_case = true)]
    loglevel: Level,
    /// Log errors only, and shorten the report
    #[arg(long)]
    quiet: bool,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Info as u8);
/// The progress bar on show, which a line must not run into.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub(crate) fn init(flags: &LogFlags) {
    let level = if flags.quiet {
        Level::Error
    } else {
        flags.loglevel
    };
    LEVEL.store(level as u8, Ordering::Relaxed);
}

pub(crate) fn enabled(level: Level) -> bool {
    level as u8 >= LEVEL.load(Ordering::Relaxed)
}

pub(crate) fn set_bar(bar: Option<ProgressBar>) {
    *BAR.lock().unwrap_or_else(PoisonError::into_inner) = bar;
}

/// Writes `text` to standard error in one piece. A closed standard error must not end a run.
pub(crate) fn plain(text: &str) {
    let write = || drop(io::stderr().write_all(text.as_bytes()));
    match &*BAR.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// The work behind [`log!`].
pub(crate) fn write(level: Level, message: fmt::Arguments<'_>, fields: &[(&str, Value)]) {
    let (name, tag) = match level {
        Level::Debug => ("dbug", "DBG"),
        Level::Verbose => ("trace", "VRB"),
        Level::Info => ("info", "INF"),
        Level::Warning => ("warn", "WRN"),
        Level::Error => ("err", "ERR"),
        Level::Critical => ("crit", "CRI"),
        Level::Fatal => ("fatal", "FTL"),
    };
    let now = jiff::Timestamp::now();
    let mut line = String::new();
    if io::stderr().is_terminal() {
        let time = jiff::tz::TimeZone::system().to_datetime(now).time();
        let _ = write!(line, "{time:.3} [{tag}] {message}");
        for (key, value) in fields {
            let _ = write!(line, ", {key}={value}");
        }
        line = printable(&line);
    } else {
        let (seconds, micros) = (now.as_second(), now.subsec_microsecond());
        let message = Value::from(message.to_string());
        let _ = write!(
            line,
            r#"{{"ts":{seconds}.{micros:06},"level":"{name}","msg":{message}"#
        );
        for (key, value) in fields {
            let _ = write!(line, r#","{key}":{value}"#);
        }
        line.push('}');
    }
    line.push('\n');
    plain(&line);
}

/// `text` with control characters escaped, so that a peer's words cannot drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}
