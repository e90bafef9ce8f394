//! Chooses how many workers take new tunnels, and connections that go into them.
//!
//! Connections on one worker share tunnels, wake-ups and writes. Splitting them costs about a third
//! more CPU per request, and pays only if there is a core to run the second worker on. The proxy
//! shares its cores with the applications that it serves, so it starts with one worker for every
//! two cores, and uses the rest while those are saturated.

use std::time::{Duration, Instant};

use rustix::thread::sched_getaffinity;

/// The least time over which load is measured.
const SAMPLE: Duration = Duration::from_millis(100);

/// The share of a core from which a worker counts as saturated, and below which it no longer does.
/// They are far apart because spreading the load is itself what lowers it.
const SATURATED: f64 = 0.85;
const RELIEVED: f64 = 0.3;

pub(crate) struct Balancer {
    workers: usize,
    /// How many of them take connections even when the load is light.
    active: usize,
    is_saturated: bool,
    /// When the load was last measured, and the CPU time used until then.
    sample: (Instant, Duration),
}

/// How many of `workers` take connections even when the load is light.
pub(crate) fn active_workers(workers: usize, stated_cores: Option<usize>) -> usize {
    // The machine's cores, not the container's share of them: the applications run there too.
    let cores = sched_getaffinity(None).map_or(usize::MAX, |set| set.count() as usize);
    for_cores(workers, cores.max(stated_cores.unwrap_or(0)))
}

fn for_cores(workers: usize, cores: usize) -> usize {
    (cores / 2).clamp(1, workers)
}

impl Balancer {
    pub(crate) fn new(workers: usize, active: usize, now: Instant) -> Self {
        Self {
            workers,
            active,
            is_saturated: false,
            sample: (now, Duration::ZERO),
        }
    }

    /// How many workers to use now. `cpu_time` is the caller's, which stands for all in use.
    pub(crate) fn in_use(&mut self, now: Instant, cpu_time: impl FnOnce() -> Duration) -> usize {
        let elapsed = now.saturating_duration_since(self.sample.0);
        if self.active < self.workers && elapsed >= SAMPLE {
            let cpu_time = cpu_time();
            let load = cpu_time
                .saturating_sub(self.sample.1)
                .div_duration_f64(elapsed);
            self.is_saturated = load
                >= if self.is_saturated {
                    RELIEVED
                } else {
                    SATURATED
                };
            self.sample = (now, cpu_time);
        }
        match self.is_saturated {
            true => self.workers,
            false => self.active,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers used after each of a series of seconds at the given loads.
    fn used(workers: usize, cores: usize, loads: &[f64]) -> Vec<usize> {
        let (mut now, mut cpu_time) = (Instant::now(), Duration::ZERO);
        let mut balancer = Balancer::new(workers, for_cores(workers, cores), now);
        let second = |&load| {
            now += Duration::from_secs(1);
            cpu_time += Duration::from_secs_f64(load);
            balancer.in_use(now, || cpu_time)
        };
        loads.iter().map(second).collect()
    }

    #[test]
    fn with_cores_to_spare_every_worker_is_used() {
        assert_eq!(used(4, 16, &[0.0, 1.0]), [4, 4]);
    }

    #[test]
    fn with_few_cores_the_rest_are_used_only_under_load() {
        assert_eq!(used(2, 2, &[0.0, 0.7, 0.9, 0.5, 0.1]), [1, 1, 2, 2, 1]);
        assert_eq!(used(8, 8, &[0.5, 1.0]), [4, 8]);
        assert_eq!(used(1, 1, &[1.0]), [1]);
    }
}
