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

/// How long a host stays known after it last answered.
const MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_HOSTS: usize = 1024;

/// The hosts outside the mesh that have answered, and when.
#[derive(Default)]
pub(crate) struct NonMeshCache(RefCell<HashMap<IpAddr, Instant>>);

impl NonMeshCache {
    /// How long a connection waits for its destination to be listed: ten times the period for which
    /// istiod gathers changes before it pushes.
    pub(crate) const WAIT: Duration = Duration::from_secs(1);

    pub(crate) fn contains(&self, ip: IpAddr, now: Instant) -> bool {
        let hosts = self.0.borrow();
        hosts.get(&ip).is_some_and(|&seen| now < seen + MEMORY)
    }

    pub(crate) fn record(&self, ip: IpAddr, answered: bool, now: Instant) {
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
        let (non_mesh, now, ip) = (
            NonMeshCache::default(),
            Instant::now(),
            [10, 0, 0, 1].into(),
        );
        assert!(!non_mesh.contains(ip, now));
        non_mesh.record(ip, true, now);
        assert!(non_mesh.contains(ip, now + MEMORY / 2) && !non_mesh.contains(ip, now + MEMORY));
        non_mesh.record(ip, false, now);
        assert!(!non_mesh.contains(ip, now));

        for bits in 0..5000 {
            non_mesh.record(Ipv4Addr::from_bits(bits).into(), true, now);
        }
        assert!(non_mesh.0.borrow().len() <= MAX_HOSTS);
    }
}
