//! What goes wrong meanwhile with the link between the two pods.

use std::thread;
use std::time::Duration;

use crate::fixture::Fixture;

const LENGTH: Duration = Duration::from_secs(2);

/// The rest of an iptables rule for the tunnels' packets.
const FAULTS: [&str; 3] = [
    "-j DROP",
    "-m statistic --mode random --probability 0.1 -j DROP",
    // An ICMP error in answer to a SYN or a SYN-ACK fails a plain TCP connection too.
    "--tcp-flags SYN NONE -j REJECT --reject-with icmp-host-unreachable",
];

pub(crate) struct Faults<'a> {
    fixture: &'a Fixture,
    pub(crate) count: usize,
}

impl<'a> Faults<'a> {
    pub(crate) fn new(fixture: &'a Fixture) -> Self {
        Self { fixture, count: 0 }
    }

    /// Brings on the next kind of fault in both directions, and returns once it is over.
    pub(crate) fn next(&mut self) {
        let fault = FAULTS[self.count % FAULTS.len()];
        let change = |verb| {
            for packets in ["INPUT -p tcp --dport 15008", "OUTPUT -p tcp --sport 15008"] {
                let rule = format!("{verb} {packets} {fault}");
                self.fixture.store.pod.run("iptables", &rule).unwrap();
            }
        };
        change("-I");
        thread::sleep(LENGTH);
        let rules = self.fixture.store.pod.run("iptables-save", "-c -t filter");
        let is_hit = |rule: &str| rule.contains("15008") && !rule.starts_with("[0:");
        assert!(rules.unwrap().lines().any(is_hit), "`{fault}` hit nothing");
        change("-D");
        self.count += 1;
    }
}
