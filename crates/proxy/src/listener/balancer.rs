//! Chooses the worker for each new connection.
//!
//! Connections on one worker share tunnels, wake-ups and writes. Splitting them costs about a third
//! more CPU per request, and pays only if there is a core to run the second worker on. The proxy
//! shares its cores with the applications that it serves, so it starts with one worker for every
//! two cores, and uses the rest while those are saturated.

use std::time::{Duration, Instant};

/// The least time over which load is measured.
const SAMPLE: Duration = Duration::from_millis(100);

/// The share of a core from which a worker counts as saturated, and below which it no longer does.
/// They are far apart because spreading the load is itself what lowers it.
const SATURATED: f64 = 0.85;
const RELIEVED: f64 = 0.3;

pub(crate) struct Balancer {
    workers: usize,
    /// How many of them take connections even when the load is light.
    always: usize,
    is_saturated: bool,
    /// When the load was last measured, and the CPU time used until then.
    sample: (Instant, Duration),
    last: usize,
}

impl Balancer {
    pub(crate) fn new(workers: usize, cores: usize, now: Instant) -> Self {
        let always = (cores / 2).clamp(1, workers);
        Self {
            workers,
            always,
            is_saturated: false,
            sample: (now, Duration::ZERO),
            last: 0,
        }
    }

    /// The next worker's index. `cpu_time` is that of worker 0, which stands for all in use.
    pub(crate) fn next(&mut self, now: Instant, cpu_time: impl FnOnce() -> Duration) -> usize {
        let elapsed = now.saturating_duration_since(self.sample.0);
        if self.always < self.workers && elapsed >= SAMPLE {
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
        self.last = (self.last + 1)
            % if self.is_saturated {
                self.workers
            } else {
                self.always
            };
        self.last
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The workers used after each of a series of seconds at the given loads.
    fn used(workers: usize, cores: usize, loads: &[f64]) -> Vec<usize> {
        let (mut now, mut cpu_time) = (Instant::now(), Duration::ZERO);
        let mut balancer = Balancer::new(workers, cores, now);
        let second = |&load| {
            now += Duration::from_secs(1);
            cpu_time += Duration::from_secs_f64(load);
            (0..20)
                .map(|_| balancer.next(now, || cpu_time))
                .collect::<BTreeSet<_>>()
                .len()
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
