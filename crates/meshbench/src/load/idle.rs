//! Memory: of fresh proxies, and for each connection that they hold open.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use culvert_results::RunResult;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Metric, Protocol, RunFlag, Sample, Server, connect};
use crate::http;
use crate::place::Testbed;
use crate::plane::Variant;
use crate::process::pause;

/// Time for start-up work to end and for freed memory to be returned.
const SETTLE: Duration = Duration::from_millis(300);

pub(super) fn run(testbed: &Testbed, variant: &Variant, count: u32) -> Result<Sample> {
    allow_files(u64::from(count) + 1024)?;
    let application = Server::Nginx.start(testbed, Protocol::Http1)?;
    let deployment = variant.deploy(testbed, application.address)?;
    // One request first, so that certificates are loaded and a tunnel exists.
    connect(testbed, &deployment, 1)?;
    pause(SETTLE)?;
    let idle = deployment.memory()?;

    let started = Instant::now();
    let connections = connect(testbed, &deployment, count)?;
    pause(SETTLE)?;
    let loaded = deployment.memory()?;

    // A proxy that had dropped connections would seem to need less memory.
    let request = deployment.request_head(0);
    let mut lost =
        (connections.iter()).filter(|connection| http::call(*connection, &request).is_err());
    let flag = lost
        .next()
        .map(|_| RunFlag::Errors("an idle connection was lost".to_owned()));
    deployment.check()?;

    let growth = loaded.anonymous as f64 - idle.anonymous as f64;
    let values = [
        (Metric::ResidentMemory, idle.resident as f64),
        (Metric::MemoryPerConnection, growth / f64::from(count)),
    ];
    Ok(Sample {
        values: values.into(),
        flag,
        result: RunResult {
            run_type: "idle".to_owned(),
            actual_duration: started.elapsed().as_nanos().try_into()?,
            num_threads: count.into(),
            ..RunResult::default()
        },
    })
}

/// Raises the limit on open files, for this process and its children, as far as it goes.
pub(super) fn allow_files(needed: u64) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    ensure!(
        maximum.is_none_or(|maximum| maximum >= needed),
        "this measure needs {needed} open files; raise `ulimit -Hn`"
    );
    let current = maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}
