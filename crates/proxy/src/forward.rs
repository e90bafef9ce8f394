//! An explicit forward's hosts, and what is known of their health.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use culvert_identity::SpiffeId;
use culvert_mesh::egress::{Host, Target};
use culvert_mesh::{HboneTarget, Route};

/// How long an address that has failed is tried only after all the others.
const EJECTION_TIME: Duration = Duration::from_secs(30);
const MAX_EJECTED: usize = 4096;

/// Where an explicit forward leads.
#[derive(Debug)]
pub struct Forward {
    /// The workload's hosts, in the order in which they are tried; at least one.
    pub hosts: Vec<Target>,
    /// What each must prove.
    pub identities: Arc<[SpiffeId]>,
    /// Where tunnels go, if not to the host itself.
    pub hbone_ip: Option<IpAddr>,
    /// Their port.
    pub hbone_port: u16,
}

impl Forward {
    /// The route to `authority`, which is an address of one of the hosts.
    pub fn route(&self, authority: SocketAddr) -> Route {
        let next_hop = SocketAddr::new(self.hbone_ip.unwrap_or(authority.ip()), self.hbone_port);
        Route {
            tunnel: Some(HboneTarget {
                authority,
                identities: self.identities.clone(),
            }),
            ..Route::plain(next_hop)
        }
    }

    /// The route, if there is nothing to look up or to choose.
    pub fn only_route(&self) -> Option<Route> {
        let [Target { host, port }] = &self.hosts[..] else {
            return None;
        };
        match host {
            Host::Address(ip) => Some(self.route((*ip, *port).into())),
            Host::Name(_) => None,
        }
    }

    /// Whether `to` has this address, by itself or under the `name` that it was found by.
    pub(crate) fn lists(&self, name: &str, address: SocketAddr) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name);
        let is_host = |host: &Host| match host {
            Host::Address(ip) => *ip == address.ip(),
            Host::Name(listed) => listed.eq_ignore_ascii_case(name),
        };
        (self.hosts.iter()).any(|it| it.port == address.port() && is_host(&it.host))
    }
}

/// What the workers have learnt about the forwards' hosts.
#[derive(Default)]
pub(crate) struct ForwardHealth {
    /// Until when each tunnel's address, with the authority asked of it, is ejected.
    ejected: HashMap<(SocketAddr, SocketAddr), Instant>,
    /// Each configured name's latest addresses. They serve while it cannot be resolved, which is safe
    /// because a peer proves its identity wherever it is.
    pub(crate) resolved: HashMap<String, Arc<[IpAddr]>>,
}

impl ForwardHealth {
    pub(crate) fn lock(health: &Mutex<Self>) -> MutexGuard<'_, Self> {
        health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(route: &Route) -> (SocketAddr, SocketAddr) {
        let authority = route.tunnel.as_ref().map(|it| it.authority);
        (route.next_hop, authority.unwrap_or(route.next_hop))
    }

    /// When an ejection ends, only one connection is admitted to find out whether the host is back,
    /// since a silent host costs each dial its whole timeout.
    pub(crate) fn admits(&mut self, route: &Route, now: Instant) -> bool {
        match self.ejected.get_mut(&Self::key(route)) {
            Some(until) if now < *until => return false,
            Some(until) => *until = now + EJECTION_TIME,
            None => {}
        }
        true
    }

    pub(crate) fn restore(&mut self, route: &Route) {
        self.ejected.remove(&Self::key(route));
    }

    /// Tells whether that is news.
    pub(crate) fn eject(&mut self, route: &Route, now: Instant) -> bool {
        if self.ejected.len() >= MAX_EJECTED {
            self.ejected.clear();
        }
        self.ejected
            .insert(Self::key(route), now + EJECTION_TIME)
            .is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_connection_tries_an_ejected_address_after_each_ejection_time() {
        let (mut health, now) = (ForwardHealth::default(), Instant::now());
        let [failed, other] = [1, 2].map(|it| Route::plain(([192, 0, 2, it], 15008).into()));
        health.eject(&failed, now);
        assert!(health.admits(&other, now) && !health.admits(&failed, now + EJECTION_TIME / 2));
        for later in [now + EJECTION_TIME, now + 2 * EJECTION_TIME] {
            assert!(health.admits(&failed, later) && !health.admits(&failed, later));
        }

        for port in 0..5000 {
            health.eject(&Route::plain(([192, 0, 2, 3], port).into()), now);
        }
        assert!(health.ejected.len() <= MAX_EJECTED);
    }
}
