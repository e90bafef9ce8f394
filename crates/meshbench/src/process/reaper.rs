//! The process that cleans up after meshbench, however it ends.
//!
//! No handler runs on SIGKILL, so cleaning up is left to a second process. It leads the process
//! group that every child joins, and waits on a pipe whose other end only meshbench holds. When the
//! pipe closes it removes the throw-away files and kills the group, itself included.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpgrp, getpid, kill_current_process_group};

/// The hidden subcommand that runs [`serve`].
pub(crate) const SUBCOMMAND: &str = "reaper";

/// meshbench's handle on the reaper. Dropping it cleans up, and waits until that is done.
pub(crate) struct Reaper {
    process: Child,
    scratch: PathBuf,
}

impl Reaper {
    pub(crate) fn start() -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            // Under another name it survives a `pkill -9 meshbench`.
            .arg0("bench-reaper")
            .arg(SUBCOMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the process that cleans up")?;
        super::tree::started().insert(process.id());
        let mut line = String::new();
        let stdout = process.stdout.take().context("stdout was piped")?;
        io::BufRead::read_line(&mut io::BufReader::new(stdout), &mut line)?;
        let reaper = Self {
            process,
            scratch: line.trim_end_matches('\n').into(),
        };
        ensure!(!line.is_empty(), "the process that cleans up did not start");
        Ok(reaper)
    }

    /// A folder, readable by this user alone, that is removed at the end.
    pub(crate) fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Makes `command`, and whatever it starts, end no later than meshbench does.
    pub(crate) fn adopt(&self, command: &mut Command) {
        command.process_group(self.process.id().cast_signed());
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // Closes the pipe, then waits.
        let _ = self.process.wait();
    }
}

/// The reaper's own `main`. It makes the folder itself, so that it never removes another's.
pub(crate) fn serve() -> Result<()> {
    ensure!(
        getpgrp() == getpid()
            && rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(io::stdin())?.st_mode)
                .is_fifo(),
        "only meshbench itself may run `{SUBCOMMAND}`"
    );
    rustix::thread::set_name(c"bench-reaper")?;
    let scratch = tempfile::Builder::new()
        .prefix("meshbench-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir()
        .context("cannot make a temporary folder; check TMPDIR")?;
    let path = scratch.path().to_str().context("TMPDIR is not UTF-8")?;
    io::Write::write_all(&mut io::stdout(), format!("{path}\n").as_bytes())?;

    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    // A child that is still running may add a file meanwhile, but not for long.
    let _ = (0..10).find(|_| fs::remove_dir_all(path).is_ok());
    Ok(kill_current_process_group(Signal::KILL)?)
}
