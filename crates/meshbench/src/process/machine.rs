//! What `/proc` says about the whole machine's CPU time.

use std::fs;
use std::time::Duration;

/// In a process's flags.
const KERNEL_THREAD: u64 = 0x0020_0000;

/// Clock ticks that the machine's cores have spent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticks {
    all: u64,
    /// In any process, less interrupts.
    processes: u64,
    interrupts: u64,
    /// In another guest of the host.
    stolen: u64,
}

impl Ticks {
    pub(crate) fn now() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/stat").ok()?)
    }

    fn parse(stat: &str) -> Option<Self> {
        let states @ [user, nice, system, _, _, irq, softirq, steal] = numbers(stat, 1)?;
        Some(Self {
            all: states.iter().sum(),
            processes: user + nice + system,
            interrupts: irq + softirq,
            stolen: steal,
        })
    }

    /// The CPU time of the whole machine from then to now.
    pub(crate) fn work_since(earlier: Option<Self>) -> Option<Duration> {
        let [earlier, now] = [earlier?, Self::now()?].map(|it| it.processes + it.interrupts);
        let ticks = now.saturating_sub(earlier) as f64;
        Some(Duration::from_secs_f64(
            ticks / rustix::param::clock_ticks_per_second() as f64,
        ))
    }
}

/// Who has used the machine. Take it while meshbench has no busy child.
#[derive(Clone, Copy)]
pub(crate) struct CpuSnapshot {
    machine: Ticks,
    /// Of meshbench, and its children that have ended.
    ours: u64,
    /// The same for every process that `/proc` shows.
    programs: u64,
}

impl CpuSnapshot {
    pub(crate) fn now() -> Option<Self> {
        let stats = (fs::read_dir("/proc").ok()?.flatten())
            .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
            .filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok());
        Some(Self {
            programs: stats.filter_map(|stat| program_ticks(&stat)).sum(),
            ours: program_ticks(&fs::read_to_string("/proc/self/stat").ok()?)?,
            machine: Ticks::now()?,
        })
    }

    /// The share of the machine that other work has had since `earlier`, at least.
    ///
    /// Adding up the other programs misses those outside our container. Taking ours from the
    /// machine's total misses as much as our network traffic cost, because a process is charged
    /// for interrupts that the total lists apart. So this is the larger of the two.
    pub(crate) fn other_work_since(self, earlier: Self) -> Option<f64> {
        let grown = |of: fn(Self) -> u64| of(self).saturating_sub(of(earlier));
        let everybody = grown(|it| it.programs).max(grown(|it| it.machine.processes));
        let others = everybody.saturating_sub(grown(|it| it.ours)) + grown(|it| it.machine.stolen);
        let all = grown(|it| it.machine.all);
        (all > 0).then(|| others as f64 / all as f64)
    }
}

/// The time of a process and of its ended children, unless it is the kernel's.
fn program_ticks(stat: &str) -> Option<u64> {
    let [flags, _, _, _, _, times @ ..] = numbers::<9>(stat.rsplit_once(')')?.1, 6)?;
    (flags & KERNEL_THREAD == 0).then(|| times.iter().sum())
}

fn numbers<const N: usize>(text: &str, skip: usize) -> Option<[u64; N]> {
    let words = text.split_whitespace().skip(skip).take(N);
    let numbers: Vec<_> = words.map_while(|word| word.parse().ok()).collect();
    numbers.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_work_shows_even_when_ours_is_spent_in_interrupts() {
        let cpu_snapshot = |machine, times, programs| CpuSnapshot {
            machine: Ticks::parse(machine).unwrap(),
            ours: program_ticks(&format!("7 (a) b) S 1 7 7 0 -1 4 90 80 0 0 {times} 20")).unwrap(),
            programs,
        };
        let earlier = cpu_snapshot("cpu  100 0 100 800 0 0 0 0 0 0\ncpu0 1", "1 1 0 0", 2);
        let in_sight = cpu_snapshot("cpu  160 0 160 820 0 0 60 0 0 0", "5 7 60 90", 182);
        assert_eq!(in_sight.other_work_since(earlier), Some(0.1));
        let hidden = cpu_snapshot("cpu  190 10 160 820 0 0 10 10 0 0", "5 7 60 50", 122);
        assert_eq!(hidden.other_work_since(earlier), Some(0.25));
        assert_eq!(hidden.other_work_since(hidden), None);
        assert_eq!(
            program_ticks("2 (k) S 0 0 0 0 -1 2129984 0 0 0 0 0 9 0 0"),
            None
        );
    }
}
