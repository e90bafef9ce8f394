//! The machine and the programs that a result belongs to.

use std::collections::BTreeMap;
use std::{fs, thread};

use culvert_results::StartTime;
use serde::{Deserialize, Serialize};

use crate::cluster::ClusterInfo;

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
    /// If there is one, the kernel, the CPU and the cores are its nodes'.
    pub(crate) cluster: Option<ClusterInfo>,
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
            cluster: None,
        }
    }
}
