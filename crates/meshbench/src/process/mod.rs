//! Child processes: started under the reaper, watched while they run, and killed when dropped.

pub(crate) mod interrupt;
pub(crate) mod machine;
pub(crate) mod reaper;
mod tree;
mod usage;

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, kill_process, pidfd_open, pidfd_send_signal,
    set_child_subreaper,
};
pub(crate) use usage::{Memory, is_listening};

/// How long any one step may take before it counts as stuck.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// A child process whose output goes to a log file.
pub(crate) struct Process {
    name: String,
    child: RefCell<Child>,
    /// The process that it has started in its place, which writes to the same log.
    successor: Option<(Pid, OwnedFd)>,
    log: PathBuf,
    /// Where this process's part of the log begins.
    log_start: usize,
    /// Whether the processes that it starts are measured and ended with it.
    has_descendants: bool,
}

impl Process {
    /// Starts `command` through `spawn`, and appends its command line and output to `log`.
    pub(crate) fn start(
        name: &str,
        command: &mut Command,
        log: &Path,
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Result<Self> {
        let mut file = (File::options().create(true).append(true).open(log))
            .with_context(|| format!("cannot write {}", log.display()))?;
        writeln!(file, "$ {command:?}")?;
        let log_start = file.metadata()?.len().try_into()?;
        command.stdin(Stdio::null());
        command.stdout(file.try_clone()?).stderr(file);
        let child = spawn(command)
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        tree::started().insert(child.id());
        Ok(Self {
            name: name.to_owned(),
            child: RefCell::new(child),
            successor: None,
            log: log.to_owned(),
            log_start,
            has_descendants: false,
        })
    }

    /// For a program that we do not know, which may start workers or turn into a daemon.
    pub(crate) fn with_descendants(start: impl FnOnce() -> Result<Self>) -> Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let mut process = start()?;
        process.has_descendants = true;
        Ok(process)
    }

    /// Fails if the process has ended.
    pub(crate) fn check(&self) -> Result<()> {
        match self.status()? {
            Some(status) => Err(self.ended(status).into()),
            None => Ok(()),
        }
    }

    pub(crate) fn wait_until_listening(&self, port: u16) -> Result<()> {
        let what = format!("the {} to listen on port {port}", self.name);
        poll(&what, || {
            self.check()?;
            Ok(usage::is_listening(self.id(), port).then_some(()))
        })
    }

    /// Lets the process work for `length`, or until it ends, for as long as `healthy` succeeds.
    pub(crate) fn run_for(&self, length: Duration, healthy: impl Fn() -> Result<()>) -> Result<()> {
        // Waking seldom keeps this process out of the measurement.
        let deadline = Instant::now() + length;
        while self.status()?.is_none() && Instant::now() < deadline {
            healthy()?;
            pause(deadline.saturating_duration_since(Instant::now()).min(NAP))?;
        }
        Ok(())
    }

    /// Waits for the process to end, and fails unless it succeeds.
    pub(crate) fn finish(&self) -> Result<()> {
        let status = poll(&format!("the {} to finish", self.name), || self.status())?;
        if !status.success() {
            return Err(self.ended(status).into());
        }
        Ok(())
    }

    /// Sends SIGINT, on which load generators report and exit.
    pub(crate) fn interrupt(&self) -> Result<()> {
        self.check()?;
        Ok(kill_process(
            Pid::from_child(&self.child.borrow()),
            Signal::INT,
        )?)
    }

    /// Sends SIGTERM, and waits for the process to end.
    pub(crate) fn terminate(&self) -> Result<()> {
        self.signal_and_wait(Signal::TERM)
    }

    /// Has a Culvert proxy start its successor, which this then stands for.
    pub(crate) fn upgrade(&mut self) -> Result<()> {
        let before = self.output().len();
        self.signal_and_wait(Signal::USR2)?;
        let output = self.output();
        let (_, rest) = (output[before..].rsplit_once("the successor has taken over\tpid="))
            .with_context(|| format!("the {} has left no successor", self.name))?;
        let pid = rest
            .split_whitespace()
            .next()
            .and_then(|it| Pid::from_raw(it.parse().ok()?));
        let pid = pid.context("the successor has no pid")?;
        self.successor = Some((pid, pidfd_open(pid, PidfdFlags::empty())?));
        Ok(())
    }

    fn signal_and_wait(&self, signal: Signal) -> Result<()> {
        self.check()?;
        match &self.successor {
            Some((_, process)) => pidfd_send_signal(process, signal)?,
            None => kill_process(Pid::from_child(&self.child.borrow()), signal)?,
        }
        poll(&format!("the {} to exit", self.name), || self.status()).map(drop)
    }

    pub(crate) fn cpu(&self) -> Result<Duration> {
        self.check()?;
        if self.has_descendants {
            ensure!(
                tree::orphans().is_empty(),
                "a process has left its command, and so cannot be measured; it must stay in the foreground"
            );
            return Ok(usage::tree_cpu(self.id()));
        }
        usage::cpu(self.id()).with_context(|| format!("cannot read the {}'s CPU time", self.name))
    }

    pub(crate) fn memory(&self) -> Result<Memory> {
        self.check()?;
        let memory = match self.has_descendants {
            true => usage::tree_memory(self.id()),
            false => usage::memory(self.id()),
        };
        memory.with_context(|| format!("cannot read the {}'s memory", self.name))
    }

    /// All that the process has printed.
    pub(crate) fn output(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(log.get(self.log_start..).unwrap_or_default()).into_owned()
    }

    /// The process's view of the files, once it has a /run that is not ours.
    pub(crate) fn own_root(&self) -> Option<PathBuf> {
        let root = PathBuf::from(format!("/proc/{}/root", self.id()));
        let [ours, its] = [Path::new("/"), &root].map(|root| fs::metadata(root.join("run")));
        (ours.ok()?.dev() != its.ok()?.dev()).then_some(root)
    }

    fn id(&self) -> u32 {
        let successor = self
            .successor
            .as_ref()
            .map(|(pid, _)| pid.as_raw_pid().unsigned_abs());
        successor.unwrap_or(self.child.borrow().id())
    }

    fn status(&self) -> Result<Option<ExitStatus>> {
        // Only its parent can learn how a successor ended, so that has the first process's status.
        if let Some((_, process)) = &self.successor {
            let exited = &mut [PollFd::new(process, PollFlags::IN)];
            if rustix::event::poll(exited, Some(&Default::default())).unwrap_or(0) == 0 {
                return Ok(None);
            }
        }
        Ok(self.child.borrow_mut().try_wait()?)
    }

    fn ended(&self, status: ExitStatus) -> Ended {
        Ended {
            name: self.name.clone(),
            status,
            log_tail: log_tail(&self.output()),
            log: self.log.clone(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some((_, process)) = &self.successor {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
        let child = self.child.get_mut();
        if self.has_descendants {
            // Once it has been waited for, its id may be another's.
            tree::kill(matches!(child.try_wait(), Ok(None)).then(|| child.id()));
        }
        let _ = child.kill();
        let _ = child.wait();
        tree::started().remove(&child.id());
    }
}

/// The line most likely to say what went wrong.
pub(crate) fn log_tail(output: &str) -> String {
    let mut lines = output
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let error = lines
        .clone()
        .rfind(|line| line.to_lowercase().contains("error"));
    let line = error.or(lines.next_back()).unwrap_or_default();
    line.chars().take(400).collect()
}

/// A process failed, or ended when it should have run on.
#[derive(Debug)]
pub(crate) struct Ended {
    name: String,
    pub(crate) status: ExitStatus,
    log_tail: String,
    log: PathBuf,
}

impl fmt::Display for Ended {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the {} ended with {}", self.name, self.status)?;
        if !self.log_tail.is_empty() {
            write!(formatter, ", after printing \"{}\"", self.log_tail)?;
        }
        if self.status.success() {
            write!(formatter, "; it must stay in the foreground")?;
        }
        write!(formatter, "; see {}", self.log.display())
    }
}

impl std::error::Error for Ended {}

/// The longest that a signal goes unnoticed.
const NAP: Duration = Duration::from_millis(100);

/// Sleeps, unless interrupted.
pub(crate) fn pause(length: Duration) -> Result<()> {
    let deadline = Instant::now() + length;
    loop {
        interrupt::check()?;
        match deadline.checked_duration_since(Instant::now()) {
            Some(left) => thread::sleep(left.min(NAP)),
            None => return Ok(()),
        }
    }
}

/// Calls `attempt` until it gives a value. `what` completes "gave up waiting for".
pub(crate) fn poll<T>(what: &str, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll_for(what, TIMEOUT, attempt)
}

pub(crate) fn poll_for<T>(
    what: &str,
    limit: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if Instant::now() > deadline {
            bail!("gave up waiting for {what} after {limit:.0?}");
        }
        pause(Duration::from_millis(4))?;
    }
}
