//! Who holds how much of the proxy: the process, each pod on a node, and each of a pod's callers.
//!
//! Each is a [share](Quota::share) of the one before, so a greedy caller leaves room for the pod's
//! other callers, and a greedy pod for the node's other pods. What a pod dials is one more caller.
//!
//! A count cannot be taken back, so one address could take a new share at each pod until nothing was
//! left. On a node it therefore also has an account of its own, for all pods together.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use culvert_hbone::Settings;
use culvert_net::{Limit, Quota};

use crate::config::{Counts, Limits};

/// One caller's tunnels to one pod, handshakes included. Another network's gateway brings one for
/// each connection.
const TUNNELS_PER_CALLER: usize = 16_384;

/// Requests that wait for an external authorizer or for keys: of the process, and of any part of it.
const WAITING_REQUESTS: usize = 16_384;
const WAITING_REQUESTS_PER_SHARE: usize = 4096;

const UNCAPPED: Counts = Counts {
    connections: usize::MAX,
    tunnels: usize::MAX,
    handshakes: usize::MAX,
};

/// Something that is counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resource {
    /// One socket of the data path, be it a tunnel's or an application's.
    Connection,
    Tunnel,
    Handshake,
    WaitingRequest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    Process,
    Pod,
    Caller,
    Address,
}

pub(crate) struct Account {
    scope: Scope,
    /// By [`Resource`].
    quotas: [Quota; 4],
    /// For its tunnels and relays, with its share of the memory ceiling.
    pub(crate) settings: Arc<Settings>,
    parent: Option<Arc<Self>>,
    /// For a caller on a node, that of its address.
    address: Option<Arc<Self>>,
}

impl Account {
    fn new(scope: Scope, caps: Counts, settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            scope,
            quotas: [
                caps.connections,
                caps.tunnels,
                caps.handshakes,
                WAITING_REQUESTS,
            ]
            .map(Quota::new),
            settings,
            parent: None,
            address: None,
        })
    }

    /// Every count that has a cap, for the metrics.
    pub(crate) fn gauges(&self) -> Vec<(Limit, Quota)> {
        let counts = [Resource::Connection, Resource::Tunnel, Resource::Handshake];
        let counts = counts.map(|resource| (resource.limit(), self.quota(resource).clone()));
        let bytes = (
            Limit::BufferedBytes,
            self.settings.limits.memory.quota().clone(),
        );
        counts.into_iter().chain([bytes]).collect()
    }

    /// Counts `count` of `resource` until the permit is dropped, if there is room.
    pub(crate) fn acquire(
        self: &Arc<Self>,
        resource: Resource,
        count: u8,
    ) -> Result<Permit, LimitExceeded> {
        let address = self.address.as_ref().map(|account| account.quota(resource));
        if address.is_none_or(|quota| quota.room() >= count.into())
            && self.quota(resource).try_take(count.into())
        {
            return Ok(self.permit(resource, count));
        }
        self.settings.limits.hits.record(resource.limit());
        let full = std::iter::successors(Some(self), |account| account.parent.as_ref())
            .chain(&self.address)
            .filter(|account| account.quota(resource).room() < count.into())
            .last()
            .unwrap_or(self);
        Err(LimitExceeded {
            resource,
            scope: full.scope,
            held: full.quota(resource).held(),
        })
    }

    /// Counts what is open already, with or without room.
    pub(crate) fn charge(self: &Arc<Self>, resource: Resource, count: u8) -> Permit {
        self.quota(resource).take(count.into());
        self.permit(resource, count)
    }

    /// For what has been taken from its own quota.
    fn permit(self: &Arc<Self>, resource: Resource, count: u8) -> Permit {
        (self.address.iter()).for_each(|account| account.quota(resource).take(count.into()));
        Permit {
            account: self.clone(),
            resource,
            count,
        }
    }

    fn share(
        self: &Arc<Self>,
        scope: Scope,
        caps: Counts,
        address: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let [connections, tunnels, handshakes, waiting] = &self.quotas;
        Arc::new(Self {
            scope,
            quotas: [
                connections.share(caps.connections),
                tunnels.share(caps.tunnels),
                handshakes.share(caps.handshakes),
                waiting.share(WAITING_REQUESTS_PER_SHARE),
            ],
            settings: Arc::new(Settings {
                limits: self.settings.limits.share(),
                ..Settings::clone(&self.settings)
            }),
            parent: Some(self.clone()),
            address,
        })
    }

    fn quota(&self, resource: Resource) -> &Quota {
        &self.quotas[resource as usize]
    }
}

/// The accounts that all pods have in common.
pub(crate) struct ProcessLimits {
    pub(crate) process: Arc<Account>,
    limits: Limits,
    addresses: AccountMap,
}

impl ProcessLimits {
    pub(crate) fn new(limits: Limits, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            process: Account::new(Scope::Process, limits.total, Arc::new(settings)),
            limits,
            addresses: AccountMap::default(),
        })
    }

    pub(crate) fn open_workload(self: &Arc<Self>) -> WorkloadAccounts {
        let pod = match self.limits.per_pod {
            Some(caps) => self.process.share(Scope::Pod, caps, None),
            None => self.process.clone(),
        };
        WorkloadAccounts {
            outbound: pod.share(Scope::Caller, UNCAPPED, None),
            callers: AccountMap::default(),
            process: self.clone(),
            pod,
        }
    }

    fn address(&self, address: IpAddr) -> Option<Arc<Account>> {
        let Limits { total, per_pod, .. } = self.limits;
        let half = Counts {
            connections: total.connections.div_ceil(2),
            tunnels: total.tunnels.div_ceil(2),
            handshakes: total.handshakes.div_ceil(2),
        };
        let open = || Account::new(Scope::Address, half, self.process.settings.clone());
        per_pod.map(|_| self.addresses.find(address, open))
    }
}

/// The accounts of one pod.
pub(crate) struct WorkloadAccounts {
    process: Arc<ProcessLimits>,
    pod: Arc<Account>,
    /// For the connections that the pod makes.
    pub(crate) outbound: Arc<Account>,
    callers: AccountMap,
}

impl WorkloadAccounts {
    /// The account of the caller at `address`. It lasts as long as any of its permits.
    pub(crate) fn caller(&self, address: IpAddr) -> Arc<Account> {
        let caps = Counts {
            tunnels: TUNNELS_PER_CALLER,
            ..UNCAPPED
        };
        self.callers.find(address, || {
            self.pod
                .share(Scope::Caller, caps, self.process.address(address))
        })
    }
}

/// Accounts by address, for as long as anything else holds them.
#[derive(Default)]
struct AccountMap(Mutex<HashMap<IpAddr, Weak<Account>>>);

impl AccountMap {
    fn find(&self, address: IpAddr, open: impl FnOnce() -> Arc<Account>) -> Arc<Account> {
        let mut accounts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(account) = accounts.get(&address).and_then(Weak::upgrade) {
            return account;
        }
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
            // With as many places free as taken, the next pass is as many callers away.
            let live = accounts.len();
            accounts.shrink_to(2 * live);
            accounts.reserve(live);
        }
        let account = open();
        accounts.insert(address, Arc::downgrade(&account));
        account
    }
}

/// A place in an account's count.
pub(crate) struct Permit {
    pub(crate) account: Arc<Account>,
    resource: Resource,
    count: u8,
}

impl Drop for Permit {
    fn drop(&mut self) {
        for account in [&self.account].into_iter().chain(&self.account.address) {
            account.quota(self.resource).give_back(self.count.into());
        }
    }
}

/// Why there was no room.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) struct LimitExceeded {
    resource: Resource,
    scope: Scope,
    held: usize,
}

impl fmt::Display for LimitExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (held, things) = (self.held, self.resource.limit().label());
        let name = things.to_uppercase();
        match self.scope {
            _ if self.resource == Resource::WaitingRequest => {
                write!(f, "{held} requests are waiting already")
            }
            Scope::Process => write!(
                f,
                "the proxy has {held} {things}, the most that CULVERT_MAX_{name} allows"
            ),
            Scope::Pod => write!(
                f,
                "this pod has {held} {things}, the most that CULVERT_MAX_POD_{name} or its share of CULVERT_MAX_{name} allows"
            ),
            Scope::Address => write!(
                f,
                "this address has {held} {things} on the node, which is half of CULVERT_MAX_{name}"
            ),
            Scope::Caller if self.resource == Resource::Tunnel && held == TUNNELS_PER_CALLER => {
                write!(
                    f,
                    "this caller has {held} {things}, the most that one may have"
                )
            }
            Scope::Caller => write!(
                f,
                "this caller has {held} {things}, and the rest of CULVERT_MAX_{name} is kept for others"
            ),
        }
    }
}

impl Resource {
    fn limit(self) -> Limit {
        match self {
            Self::Connection => Limit::Connections,
            Self::Tunnel => Limit::Tunnels,
            Self::Handshake => Limit::Handshakes,
            Self::WaitingRequest => Limit::Waiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn pods<const N: usize>(connections: usize, per_pod: Option<Counts>) -> [WorkloadAccounts; N] {
        let limits = Limits {
            total: Counts {
                connections,
                ..UNCAPPED
            },
            per_pod,
            buffered_bytes: 0,
        };
        let process = ProcessLimits::new(limits, Settings::default());
        [(); N].map(|()| process.open_workload())
    }

    fn fill(account: &Arc<Account>, resource: Resource) -> (Vec<Permit>, String) {
        let permits = std::iter::from_fn(|| account.acquire(resource, 1).ok()).collect();
        (
            permits,
            account.acquire(resource, 1).err().unwrap().to_string(),
        )
    }

    fn host(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(number).into()
    }

    #[test]
    fn any_number_of_callers_of_one_pod_leave_room_for_another() {
        let [crowded, other] = pods(640, Some(UNCAPPED));
        let callers =
            Vec::from_iter((0..100).map(|n| fill(&crowded.caller(host(n)), Resource::Connection)));
        assert_eq!(callers[0].0.len(), 320);
        assert!(callers[1].1.starts_with("this caller has 210 connections"));
        assert!(callers[99].1.starts_with("this pod has 560 connections"));
        assert_eq!(fill(&other.outbound, Resource::Connection).0.len(), 62);

        drop(callers);
        assert_eq!(fill(&crowded.outbound, Resource::Connection).0.len(), 490);
    }

    #[test]
    fn one_address_gets_half_of_a_node_however_many_pods_it_calls() {
        let pods: [_; 8] = pods(640, Some(UNCAPPED));
        let taken = pods
            .each_ref()
            .map(|pod| fill(&pod.caller(host(1)), Resource::Connection));
        assert_eq!(
            taken
                .iter()
                .map(|(permits, _)| permits.len())
                .sum::<usize>(),
            320
        );
        assert!(taken[7].1.starts_with("this address has 320 connections"));
        for pod in &pods {
            assert!(pod.caller(host(2)).acquire(Resource::Connection, 2).is_ok());
            assert!(pod.outbound.acquire(Resource::Connection, 2).is_ok());
        }
        drop(taken);
        assert_eq!(
            fill(&pods[7].caller(host(1)), Resource::Connection).0.len(),
            320
        );
    }

    #[test]
    fn the_only_pod_can_use_the_whole_process() {
        let [pod] = pods(64, None);
        let callers =
            Vec::from_iter((0..9).map(|n| fill(&pod.caller(host(n)), Resource::Connection)));
        assert!(callers[8].1.starts_with("the proxy has 64 connections"));
    }

    #[test]
    fn a_caller_has_a_bounded_number_of_tunnels() {
        let [pod] = pods(64, None);
        let (permits, why) = fill(&pod.caller(host(1)), Resource::Tunnel);
        assert_eq!(permits.len(), TUNNELS_PER_CALLER, "{why}");
        assert!(pod.caller(host(1)).acquire(Resource::Tunnel, 1).is_err());
        assert!(pod.caller(host(2)).acquire(Resource::Tunnel, 1).is_ok());
    }

    #[test]
    fn callers_that_have_left_are_forgotten() {
        let [pod] = pods(64, None);
        let stays = pod.caller(host(0));
        (1..10_000).for_each(|number| drop(pod.caller(host(number))));
        assert!(pod.callers.0.lock().unwrap().capacity() < 16);
        assert!(Arc::ptr_eq(&stays, &pod.caller(host(0))));
    }
}
