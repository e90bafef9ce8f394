//! CPU and memory, from the kubelets' resource metrics.
//!
//! A kubelet samples each container on a timer of its own, by default 10 to 20 s apart, and stamps
//! each figure with that time. So a window runs from one of its samples to another, both under
//! load. Those are the samples that come after the one that the kubelet showed when the load began.
//! Choosing them that way needs no two clocks to agree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::error::ClusterError;
use super::kubectl::Kubectl;
use crate::process::pause;

/// How long to wait for samples, beyond the run's length.
pub(super) const SAMPLE_LIMIT: Duration = Duration::from_secs(120);
/// Between two samples. The timestamps are in whole milliseconds.
const SHORTEST_WINDOW_MS: u64 = 900;

pub(super) struct Container {
    pub(super) node: String,
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) name: &'static str,
}

/// One line of a node's metrics.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Series {
    node: String,
    name: String,
}

impl Series {
    pub(super) fn of_node(node: &str) -> Self {
        Self {
            node: node.to_owned(),
            name: "node_cpu_usage_seconds_total".to_owned(),
        }
    }

    pub(super) fn cpu(container: &Container) -> Self {
        Self::of_container("container_cpu_usage_seconds_total", container)
    }

    pub(super) fn memory(container: &Container) -> Self {
        Self::of_container("container_memory_working_set_bytes", container)
    }

    fn of_container(
        metric: &str,
        Container {
            node,
            namespace,
            pod,
            name,
        }: &Container,
    ) -> Self {
        Self {
            node: node.clone(),
            name: format!(
                "{metric}{{container=\"{name}\",namespace=\"{namespace}\",pod=\"{pod}\"}}"
            ),
        }
    }

    fn find(&self, metrics: &str) -> Option<Sample> {
        let rest = metrics
            .lines()
            .find_map(|line| line.strip_prefix(&self.name)?.strip_prefix(' '))?;
        let (value, at) = rest.split_once(' ')?;
        Some(Sample {
            value: value.parse().ok()?,
            at: at.parse().ok()?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Sample {
    value: f64,
    /// Milliseconds since 1970.
    at: u64,
}

/// The first and the last sample of a series under load.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Window {
    /// The timestamp of the sample that the kubelet showed when the load began.
    stale: Option<u64>,
    ends: Option<[Sample; 2]>,
}

impl Window {
    fn add(&mut self, sample: Sample) {
        if sample.at > *self.stale.get_or_insert(sample.at) {
            self.ends.get_or_insert([sample; 2])[1] = sample;
        }
    }

    fn is_wide(self) -> bool {
        self.ends
            .is_some_and(|[first, last]| last.at >= first.at + SHORTEST_WINDOW_MS)
    }

    /// Of a counter of CPU seconds: the cores in use. `None` if it was reset.
    pub(super) fn rate(self) -> Option<f64> {
        let [first, last] = self.ends.filter(|_| self.is_wide())?;
        (last.value >= first.value)
            .then(|| (last.value - first.value) * 1e3 / (last.at - first.at) as f64)
    }

    pub(super) fn last(self) -> Option<f64> {
        self.ends.map(|[_, last]| last.value)
    }
}

/// Watches a load that is under way until `end`, and then until every series has a window.
/// Gives up early, with what it has, unless `is_loaded`.
pub(super) fn watch(
    kubectl: &Kubectl,
    series: Vec<Series>,
    end: Instant,
    mut is_loaded: impl FnMut() -> bool,
) -> Result<BTreeMap<Series, Window>> {
    let mut windows = BTreeMap::from_iter(series.into_iter().map(|it| (it, Window::default())));
    let began = Instant::now();
    while is_loaded() {
        // Each reading costs the node some CPU, so none is taken in the middle of a run.
        let has_ended = Instant::now() >= end;
        let lacks = |window: &Window| {
            if has_ended {
                !window.is_wide()
            } else {
                window.ends.is_none()
            }
        };
        let nodes = BTreeSet::from_iter(
            windows
                .iter()
                .filter(|(_, it)| lacks(it))
                .map(|(it, _)| it.node.clone()),
        );
        for node in nodes {
            let metrics = kubectl.raw(&format!("/api/v1/nodes/{node}/proxy/metrics/resource"))?;
            for (series, window) in windows.iter_mut().filter(|(it, _)| it.node == node) {
                if let Some(sample) = series
                    .find(&metrics)
                    .filter(|_| has_ended || window.ends.is_none())
                {
                    window.add(sample);
                }
            }
        }
        match windows.iter().find(|(_, window)| !window.is_wide()) {
            None => break,
            Some((Series { node, name }, _)) if Instant::now() > end + SAMPLE_LIMIT => {
                bail!(ClusterError(format!(
                    "the kubelet of {node} gave no two samples of {name} in {SAMPLE_LIMIT:?}. \
                 Check the kubelet, or take only figures of latency and throughput"
                )))
            }
            Some(_) => {
                pause((began.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(3)))?
            }
        }
    }
    Ok(windows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_has_two_samples_under_load_and_goes_by_their_stamps() {
        let series = Series::cpu(&Container {
            node: "n1".into(),
            namespace: "a".into(),
            pod: "server".into(),
            name: "proxy",
        });
        let mut window = Window::default();
        let mut rate_after = |sample| {
            let line = |pod, sample| {
                format!(
                    "container_cpu_usage_seconds_total{{container=\"proxy\",namespace=\"a\",pod=\"{pod}\"}} {sample}\n"
                )
            };
            let metrics = line("server-2", "99 99000") + &line("server", sample);
            window.add(series.find(&metrics).unwrap());
            window.rate()
        };
        assert_eq!(rate_after("0 9999"), None);
        assert_eq!(rate_after("0 9999"), None);
        assert_eq!(rate_after("1.5 12000"), None);
        assert_eq!(rate_after("1.5 12000"), None);
        assert_eq!(rate_after("6.5e+00 22000"), Some(0.5));
        assert_eq!(rate_after("0.1 32000"), None);
    }
}
