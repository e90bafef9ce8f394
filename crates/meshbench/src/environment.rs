//! The machine and the programs that a result belongs to.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use culvert_results::StartTime;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Environment {
    pub(crate) started: StartTime,
    pub(crate) command: String,
    /// Repeats the order of the runs.
    pub(crate) seed: u32,
    pub(crate) kernel: String,
    pub(crate) cpu: String,
    /// How many this process may use.
    pub(crate) cores: usize,
    /// The share of the machine that other work kept busy during the study.
    pub(crate) other_work: Option<f64>,
    /// Whether meshbench, and so most likely the programs beside it, lack optimisation.
    pub(crate) debug_build: bool,
    pub(crate) programs: BTreeMap<String, Program>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) path: String,
    pub(crate) version: String,
    /// In seconds since 1970. It tells two builds of one version apart.
    pub(crate) modified: i64,
}

impl Environment {
    /// Everything but the programs, which are added as they are found.
    pub(crate) fn observe(seed: u32) -> Self {
        let system = rustix::system::uname();
        let kernel = [system.sysname(), system.release(), system.machine()];
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model =
            (cpuinfo.lines()).find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let arguments = std::env::args_os()
            .skip(1)
            .map(|word| word.display().to_string());
        Self {
            started: StartTime::now(),
            command: format!("meshbench {}", arguments.collect::<Vec<_>>().join(" ")),
            seed,
            kernel: kernel.map(|part| part.to_string_lossy()).join(" "),
            cpu: model.map_or("unknown", |(_, name)| name.trim()).to_owned(),
            cores: thread::available_parallelism().map_or(1, usize::from),
            other_work: None,
            debug_build: cfg!(debug_assertions),
            programs: BTreeMap::new(),
        }
    }
}

/// Clock ticks that the machine's cores have spent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticks {
    all: u64,
    /// In any process, or in another guest of the host.
    busy: u64,
    /// In meshbench, and in its children that have ended.
    ours: u64,
    /// In any process of this machine, or in the kernel.
    work: u64,
}

impl Ticks {
    pub(crate) fn now() -> Option<Self> {
        let [machine, own] = ["/proc/stat", "/proc/self/stat"].map(fs::read_to_string);
        Self::parse(&machine.ok()?, &own.ok()?)
    }

    fn parse(machine: &str, own: &str) -> Option<Self> {
        fn numbers<const N: usize>(text: &str, skip: usize) -> Option<[u64; N]> {
            let words = text.split_whitespace().skip(skip).take(N);
            let numbers: Vec<_> = words.map_while(|word| word.parse().ok()).collect();
            numbers.try_into().ok()
        }
        let states @ [user, nice, system, _, _, irq, softirq, steal] = numbers(machine, 1)?;
        Some(Self {
            all: states.iter().sum(),
            busy: user + nice + system + steal,
            work: user + nice + system + irq + softirq,
            ours: numbers::<4>(own.rsplit_once(')')?.1, 11)?.iter().sum(),
        })
    }

    /// The CPU time of the whole machine since `earlier`.
    pub(crate) fn work_since(self, earlier: Self) -> Duration {
        let ticks = self.work.saturating_sub(earlier.work);
        Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }

    /// The share of the machine that other work has had since `earlier`.
    pub(crate) fn other_work_since(self, earlier: Self) -> Option<f64> {
        let others = (self.busy + earlier.ours).saturating_sub(earlier.busy + self.ours);
        let all = self.all.checked_sub(earlier.all).filter(|all| *all > 0)?;
        Some(others as f64 / all as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_work_is_what_neither_we_nor_our_children_did() {
        let ticks = |machine, times| {
            let own = format!("7 (a) b) S 1 7 7 0 -1 4 90 80 0 0 {times} 20 0");
            Ticks::parse(machine, &own).unwrap()
        };
        let earlier = ticks("cpu  100 0 100 800 0 0 0 0 0 0\ncpu0 1", "1 1 0 0");
        let later = ticks("cpu  190 10 160 820 0 0 10 10 0 0\ncpu0 1", "5 7 60 50");
        assert_eq!(later.other_work_since(earlier), Some(0.25));
        assert_eq!(later.other_work_since(later), None);
    }
}
