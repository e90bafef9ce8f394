//! Which process a namespace belongs to, so that `cleanup` can leave a running study alone.

use std::fs;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// Holds what [`this_process`] gives.
pub(super) const ANNOTATION: &str = "meshbench-owner";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Running,
    Ended,
    /// It was on another machine, or in another container.
    Unknown,
}

/// The boot and PID namespace, the process's id there, and when it started.
pub(super) fn this_process() -> Option<String> {
    let id = std::process::id();
    Some(format!("{} {id} {}", scope()?, started(&stat(id)?)?))
}

impl Owner {
    pub(super) fn of(annotation: &str) -> Self {
        let [theirs, id, start] = Vec::from_iter(annotation.split(' '))[..] else {
            return Self::Unknown;
        };
        let process = id.parse().ok().filter(|&id| id > 0).and_then(Pid::from_raw);
        let Some(process) = process.filter(|_| scope().as_deref() == Some(theirs)) else {
            return Self::Unknown;
        };
        match stat(id) {
            Some(stat) if started(&stat) == Some(start) => Self::Running,
            Some(_) => Self::Ended,
            None if test_kill_process(process) == Err(Errno::SRCH) => Self::Ended,
            // `/proc` can hide other users' processes.
            None => Self::Unknown,
        }
    }
}

/// The boot and the PID namespace, within which a process id is unique.
fn scope() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{}/{}", boot.trim(), namespace.display()))
}

fn stat(id: impl std::fmt::Display) -> Option<String> {
    fs::read_to_string(format!("/proc/{id}/stat")).ok()
}

/// Tells a process from a later one with its id. One that only waits to be reaped has none.
fn started(stat: &str) -> Option<&str> {
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18)
}
