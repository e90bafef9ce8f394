//! The workers' runtimes, under the names that ztunnel gives those of its one runtime.

use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use tokio::runtime::RuntimeMetrics;

use super::exposition::{Family, Samples, describe, pairs};

const WORKERS: Family = ("tokio_num_workers", "Worker threads.");
const QUEUED: Family = (
    "tokio_global_queue_depth",
    "Tasks that other threads have woken, and that wait for a worker.",
);
const TASKS: Family = ("tokio_num_alive_tasks", "Tasks on the workers.");
const BUSY: Family = (
    "tokio_worker_total_busy_duration_seconds_total",
    "Time for which a worker has been busy.",
);
const PARKS: Family = (
    "tokio_worker_park_count_total",
    "Times that a worker has run out of work.",
);

pub(crate) struct RuntimeCollector {
    workers: Vec<RuntimeMetrics>,
    desc: Desc,
}

impl RuntimeCollector {
    pub(crate) fn new(workers: Vec<RuntimeMetrics>) -> prometheus::Result<Self> {
        let desc = describe(WORKERS)?;
        Ok(Self { workers, desc })
    }
}

impl Collector for RuntimeCollector {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.desc]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut out = Samples::default();
        let sum =
            |of: fn(&RuntimeMetrics) -> usize| self.workers.iter().map(of).sum::<usize>() as f64;
        out.add(WORKERS, Vec::new(), sum(RuntimeMetrics::num_workers));
        out.add(QUEUED, Vec::new(), sum(RuntimeMetrics::global_queue_depth));
        out.add(TASKS, Vec::new(), sum(RuntimeMetrics::num_alive_tasks));
        for (index, runtime) in self.workers.iter().enumerate() {
            let worker = || pairs([("worker", &index.to_string())]);
            out.add(
                BUSY,
                worker(),
                runtime.worker_total_busy_duration(0).as_secs_f64(),
            );
            out.add(PARKS, worker(), runtime.worker_park_count(0) as f64);
        }
        out.into_families()
    }
}
