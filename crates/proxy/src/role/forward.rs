//! The routes of an explicit forward: its hosts in order, with those that have just failed last.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use culvert_control::Resolve;
use culvert_mesh::egress::{Host, Target};
use culvert_mesh::{HboneTarget, Route};
use tracing::{debug, warn};

use super::egress;
use crate::config::Forward;
use crate::connection::Error;
use crate::workload::WorkloadState;

/// How long an address that has failed is tried only after all the others.
const EJECTION_TIME: Duration = Duration::from_secs(30);
const MAX_EJECTED: usize = 4096;
/// No further address is tried for a connection that has waited this long.
const PATIENCE: Duration = Duration::from_secs(60);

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
    pub(super) fn lists(&self, name: &str, address: SocketAddr) -> bool {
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
    resolved: HashMap<String, Arc<[IpAddr]>>,
}

impl ForwardHealth {
    fn lock(health: &Mutex<Self>) -> MutexGuard<'_, Self> {
        health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(route: &Route) -> (SocketAddr, SocketAddr) {
        let authority = route.tunnel.as_ref().map(|it| it.authority);
        (route.next_hop, authority.unwrap_or(route.next_hop))
    }

    /// When an ejection ends, only one connection is admitted to find out whether the host is back,
    /// since a silent host costs each dial its whole timeout.
    fn admits(&mut self, route: &Route, now: Instant) -> bool {
        match self.ejected.get_mut(&Self::key(route)) {
            Some(until) if now < *until => return false,
            Some(until) => *until = now + EJECTION_TIME,
            None => {}
        }
        true
    }

    /// Tells whether that is news.
    fn eject(&mut self, route: &Route, now: Instant) -> bool {
        if self.ejected.len() >= MAX_EJECTED {
            self.ejected.clear();
        }
        self.ejected
            .insert(Self::key(route), now + EJECTION_TIME)
            .is_none()
    }
}

/// One connection's way through a forward's hosts. A name is looked up only when its turn comes.
pub(super) struct Failover {
    forward: Arc<Forward>,
    next_host: usize,
    untried: VecDeque<Route>,
    ejected: VecDeque<Route>,
    /// Why each name so far has had no address.
    unresolved: Vec<String>,
    deadline: Instant,
}

impl Failover {
    /// Also gives the first route.
    pub(super) async fn start(
        workload: &WorkloadState,
        forward: Arc<Forward>,
    ) -> Result<(Box<Self>, Route), Error> {
        let mut failover = Box::new(Self {
            forward,
            next_host: 0,
            untried: VecDeque::new(),
            ejected: VecDeque::new(),
            unresolved: Vec::new(),
            deadline: Instant::now() + PATIENCE,
        });
        match failover.next(workload).await {
            Some(route) => Ok((failover, route)),
            None => Err(Error::Unresolved(failover.unresolved.join("; "))),
        }
    }

    /// The route to try after one has failed.
    pub(super) async fn retry(&mut self, workload: &WorkloadState) -> Option<Route> {
        match Instant::now() < self.deadline {
            true => self.next(workload).await,
            false => None,
        }
    }

    /// Notes how a dial along `route` has ended. The access log shows only a connection's last try.
    pub(super) fn record(workload: &WorkloadState, route: &Route, error: Option<&Error>) {
        let mut health = ForwardHealth::lock(&workload.proxy.forward_health);
        let Some(error) = error.filter(|it| it.is_retryable()) else {
            health.ejected.remove(&ForwardHealth::key(route));
            return;
        };
        if health.eject(route, Instant::now()) {
            warn!(target: "proxy", address = %route.next_hop, %error, "a forward's host has failed, and is tried last");
        }
    }

    async fn next(&mut self, workload: &WorkloadState) -> Option<Route> {
        let (forward, health) = (self.forward.clone(), &workload.proxy.forward_health);
        loop {
            while let Some(route) = self.untried.pop_front() {
                match ForwardHealth::lock(health).admits(&route, Instant::now()) {
                    true => return Some(route),
                    false => self.ejected.push_back(route),
                }
            }
            let Some(Target { host, port }) = forward.hosts.get(self.next_host) else {
                return self.ejected.pop_front();
            };
            self.next_host += 1;
            let route = |ip| forward.route((ip, *port).into());
            match addresses(workload, host).await {
                Ok(ips) => self.untried.extend(ips.into_iter().map(route)),
                Err(error) => {
                    debug!(target: "proxy", error, "passing over a host");
                    self.unresolved.push(error);
                }
            }
        }
    }
}

async fn addresses(workload: &WorkloadState, host: &Host) -> Result<Vec<IpAddr>, String> {
    let name = match host {
        Host::Address(ip) => return Ok(vec![*ip]),
        Host::Name(name) => name,
    };
    let found = workload.resolve(name).await;
    let resolved = &mut ForwardHealth::lock(&workload.proxy.forward_health).resolved;
    match (found, resolved.get(name)) {
        (Ok(found), _) => {
            resolved.insert(name.clone(), found.clone());
            Ok(egress::dial_order(&found))
        }
        (Err(_), Some(latest)) => Ok(egress::dial_order(latest)),
        (Err(cause), None) => Err(format!("cannot resolve {name}: {cause}")),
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
