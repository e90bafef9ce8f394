//! What `/proc` says about a running process.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::iter::Sum;
use std::time::Duration;

use anyhow::{Context, Result};

use super::tree;

/// Resident memory, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Memory {
    pub(crate) resident: u64,
    /// The part that no file backs: heap and stacks.
    pub(crate) anonymous: u64,
}

impl Sum for Memory {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            resident: sum.resident + part.resident,
            anonymous: sum.anonymous + part.anonymous,
        })
    }
}

pub(super) fn memory(pid: u32) -> Result<Memory> {
    // `smaps_rollup` counts pages, where `status` reads per-CPU counters that lag.
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    parse_memory(&text).context("smaps_rollup has no Rss or Anonymous line")
}

/// Of `root` and its descendants, with the pages that they share counted once.
pub(super) fn tree_memory(root: u32) -> Result<Memory> {
    let read = |it: &tree::Stat| fs::read_to_string(format!("/proc/{}/smaps_rollup", it.pid)).ok();
    let texts = Vec::from_iter(tree::of(root).iter().filter_map(read));
    shared_memory(&texts).context("smaps_rollup has no Pss_Anon line")
}

/// Forked workers map the same files, so the largest process stands for all in those.
fn shared_memory(texts: &[String]) -> Option<Memory> {
    let each = texts.iter().filter_map(|text| {
        let own = parse_memory(text)?;
        Some((bytes(text, "Pss_Anon:")?, own.resident - own.anonymous))
    });
    let (anonymous, files) = each.reduce(|sum, it| (sum.0 + it.0, sum.1.max(it.1)))?;
    Some(Memory {
        resident: anonymous + files,
        anonymous,
    })
}

fn parse_memory(text: &str) -> Option<Memory> {
    Some(Memory {
        resident: bytes(text, "Rss:")?,
        anonymous: bytes(text, "Anonymous:")?,
    })
}

fn bytes(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Of `root` and its descendants. Threads and children that have ended count too, to a clock tick.
pub(super) fn tree_cpu(root: u32) -> Duration {
    let each = tree::of(root).into_iter();
    each.map(|it| cpu(it.pid).unwrap_or_default().max(it.cpu) + it.children_cpu)
        .sum()
}

/// User and kernel time of the threads alive now, to the nanosecond.
pub(super) fn cpu(pid: u32) -> Result<Duration> {
    let mut total = None;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may end between the listing and the read.
        if let Ok(text) = fs::read_to_string(thread?.path().join("schedstat")) {
            let on_cpu: u64 = text.split(' ').next().unwrap_or_default().parse()?;
            *total.get_or_insert(0) += on_cpu;
        }
    }
    total
        .map(Duration::from_nanos)
        .context("the kernel has no /proc/PID/task/TID/schedstat; it needs CONFIG_SCHED_INFO")
}

/// Whether a TCP socket listens on `port` in the process's network namespace. Asking the kernel
/// leaves no trace in the program, as a trial connection would.
pub(crate) fn is_listening(pid: u32, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["tcp", "tcp6"]
        .iter()
        .filter_map(|table| File::open(format!("/proc/{pid}/net/{table}")).ok())
        .any(|table| {
            let rows = BufReader::new(table).lines().map_while(Result::ok).skip(1);
            // Listeners come first, and thousands of closed connections may follow.
            rows.take_while(|row| row.split_whitespace().nth(3) == Some(LISTEN))
                .any(|row| (row.split_whitespace().nth(1)).is_some_and(|at| at.ends_with(&suffix)))
        })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::process;

    use super::*;

    #[test]
    fn memory_is_read_in_kibibytes() {
        let text = "Rss:   3000 kB\nPss_Anon:  7 kB\nAnonymous:    200 kB\n";
        let expected = Memory {
            resident: 3_072_000,
            anonymous: 204_800,
        };
        assert_eq!(parse_memory(text), Some(expected));
        assert_eq!(parse_memory(""), None);
    }

    #[test]
    fn pages_that_workers_share_count_once() {
        let text = |rss, anonymous, share| {
            format!("Rss: {rss} kB\nPss_Anon: {share} kB\nAnonymous: {anonymous} kB\n")
        };
        let ended = String::new();
        let memory = shared_memory(&[text(5000, 1000, 500), text(3200, 1200, 700), ended]).unwrap();
        assert_eq!(
            [memory.anonymous, memory.resident],
            [1200 << 10, 5200 << 10]
        );
    }

    #[test]
    fn this_process_can_be_observed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        assert!((0..100).any(|_| is_listening(process::id(), port)));
        assert!(!is_listening(process::id(), 0));
        assert!(cpu(process::id()).unwrap() > Duration::ZERO);
        let memory = memory(process::id()).unwrap();
        assert!(0 < memory.anonymous && memory.anonymous < memory.resident);
    }
}
