//! Rollouts of the two node proxies, by turns.

use crate::fixture::Fixture;
use crate::harness::cluster::Node;

/// A successor's pod takes one of these addresses in turn.
const FIRST_HOST: u8 = 110;
const HOSTS: usize = 100;

const COUNTERS: [&str; 2] = [
    "culvert_certificate_requests_total",
    "culvert_limit_hits_total",
];

pub(crate) struct Upgrades<'a> {
    fixture: &'a Fixture,
    pub(crate) count: usize,
    /// The [`COUNTERS`] of the processes that have ended.
    retired: [f64; 2],
}

impl<'a> Upgrades<'a> {
    pub(crate) fn new(fixture: &'a Fixture) -> Self {
        Self {
            fixture,
            count: 0,
            retired: [0.0; 2],
        }
    }

    /// Panics unless the old proxy exits cleanly.
    pub(crate) fn next(&mut self) {
        let host = FIRST_HOST + (self.count % HOSTS) as u8;
        let mut old = self.fixture.start_successor(self.count % 2, host);
        self.retired = add(self.retired, &old);
        old.proxy.terminate();
        assert!(old.process.proxy.wait_for_exit().success());
        old.pod.run("ip", "link delete eth0").unwrap();
        self.count += 1;
    }

    /// The [`COUNTERS`] of every process so far.
    pub(crate) fn totals(&self) -> [f64; 2] {
        self.fixture.nodes().iter().fold(self.retired, add)
    }
}

fn add(totals: [f64; 2], node: &Node) -> [f64; 2] {
    std::array::from_fn(|index| totals[index] + node.metric(COUNTERS[index], &[]))
}
