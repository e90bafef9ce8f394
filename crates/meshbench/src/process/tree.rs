//! The processes that a program has started, such as nginx's workers.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgrp, kill_process};

/// A line of `/proc/PID/stat`.
#[derive(Debug, PartialEq)]
pub(super) struct Stat {
    pub(super) pid: u32,
    parent: u32,
    group: u32,
    has_ended: bool,
    /// Of its threads, those that have ended too. Both times are rounded down to clock ticks.
    pub(super) cpu: Duration,
    /// Of the children that it has waited for.
    pub(super) children_cpu: Duration,
}

impl Stat {
    fn parse(line: &str) -> Option<Self> {
        let (start, rest) = line.rsplit_once(") ")?;
        let fields = Vec::from_iter(rest.split(' '));
        // As proc_pid_stat(5) numbers them.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let time = |user, kernel| {
            let millis = (field(user)? + field(kernel)?) * 1000;
            Some(Duration::from_millis(
                millis / rustix::param::clock_ticks_per_second(),
            ))
        };
        Some(Self {
            pid: start.split(' ').next()?.parse().ok()?,
            parent: field(4)?.try_into().ok()?,
            group: field(5)?.try_into().ok()?,
            has_ended: fields.first() == Some(&"Z"),
            cpu: time(14, 15)?,
            children_cpu: time(16, 17)?,
        })
    }
}

/// The processes that `is_root` picks, and all their descendants.
fn trees(is_root: impl Fn(&Stat) -> bool) -> Vec<Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let lines = entries
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
        .filter_map(|entry| fs::read(entry.path().join("stat")).ok());
    let mut others =
        Vec::from_iter(lines.filter_map(|it| Stat::parse(&String::from_utf8_lossy(&it))));
    let mut found = Vec::from_iter(others.extract_if(.., |it| is_root(it)));
    let mut next = 0;
    while let Some(&Stat { pid, .. }) = found.get(next) {
        found.extend(others.extract_if(.., |it| it.parent == pid));
        next += 1;
    }
    found
}

pub(super) fn of(root: u32) -> Vec<Stat> {
    trees(|it| it.pid == root)
}

/// The children that this process has started itself, and has yet to wait for.
pub(super) fn started() -> MutexGuard<'static, BTreeSet<u32>> {
    static STARTED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    STARTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The processes that have left a command's tree, as daemons do. They have become this process's
/// children, because it is a subreaper.
pub(super) fn orphans() -> Vec<Stat> {
    let (own, group, started) = (std::process::id(), getpgrp().as_raw_pid(), started());
    trees(|it| {
        let is_ours = started.contains(&it.pid) || it.group.cast_signed() == group;
        it.parent == own && !is_ours && !it.has_ended
    })
}

/// Also ends the [`orphans`].
pub(super) fn kill(root: Option<u32>) {
    // Parents come first, so none starts a worker again.
    for process in root.into_iter().flat_map(of).chain(orphans()) {
        if let Some(pid) = Pid::from_raw(process.pid.cast_signed()) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_anything() {
        let line = "7 (a) b (c) S 3 7 5 0 -1 0 1 2 3 4 100 200 400 800 20 0 1";
        let ticks = |count: u64| {
            Duration::from_millis(count * 1000 / rustix::param::clock_ticks_per_second())
        };
        let expected = Stat {
            pid: 7,
            parent: 3,
            group: 7,
            has_ended: false,
            cpu: ticks(300),
            children_cpu: ticks(1200),
        };
        assert_eq!(Stat::parse(line), Some(expected));
    }
}
