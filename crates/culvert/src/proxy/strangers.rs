//! Addresses that the mesh does not list, but may be about to.
//!
//! DNS or the application can learn the address of a new pod or Service before xDS has delivered it. Dialled at
//! once, that pod would get plaintext. So a connection to an unknown address beside the mesh's own
//! waits a moment for it. Some networks put other hosts in the same range, and one that has
//! answered is not waited for again.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// Ten times the period for which istiod gathers changes before it pushes.
pub(super) const WAIT: Duration = Duration::from_secs(1);

/// How long a host stays known after it last answered.
const MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_HOSTS: usize = 1024;

/// The hosts outside the mesh that have answered, and when.
#[derive(Default)]
pub(super) struct Strangers(RefCell<HashMap<IpAddr, Instant>>);

impl Strangers {
    pub(super) fn contains(&self, ip: IpAddr, now: Instant) -> bool {
        let hosts = self.0.borrow();
        hosts.get(&ip).is_some_and(|&seen| now < seen + MEMORY)
    }

    pub(super) fn record(&self, ip: IpAddr, answered: bool, now: Instant) {
        let mut hosts = self.0.borrow_mut();
        if !answered {
            hosts.remove(&ip);
            return;
        }
        if hosts.len() >= MAX_HOSTS && !hosts.contains_key(&ip) {
            hosts.clear();
        }
        hosts.insert(ip, now);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_host_is_known_while_it_answers() {
        let (strangers, now, ip) = (Strangers::default(), Instant::now(), [10, 0, 0, 1].into());
        assert!(!strangers.contains(ip, now));
        strangers.record(ip, true, now);
        assert!(strangers.contains(ip, now + MEMORY / 2) && !strangers.contains(ip, now + MEMORY));
        strangers.record(ip, false, now);
        assert!(!strangers.contains(ip, now));

        for bits in 0..5000 {
            strangers.record(Ipv4Addr::from_bits(bits).into(), true, now);
        }
        assert!(strangers.0.borrow().len() <= MAX_HOSTS);
    }
}
