//! The routes of an explicit forward: its hosts in order, with those that have just failed last.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_control::Resolve;
use culvert_mesh::Route;
use culvert_mesh::egress::{Host, Target};
use tracing::{debug, warn};

use super::egress;
use crate::connection::Error;
use crate::forward::{Forward, ForwardHealth};
use crate::workload::WorkloadState;

/// No further address is tried for a connection that has waited this long.
const PATIENCE: Duration = Duration::from_secs(60);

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
            return health.restore(route);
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
