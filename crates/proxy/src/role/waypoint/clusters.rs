//! One worker's endpoints and their connections, kept in step with the mesh.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::net::SocketAddr;
use std::rc::{self, Rc};
use std::sync::{self, Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use culvert_control::Receivers;
use culvert_http::router::{Cluster, Endpoint, Unroutable};
use culvert_mesh::{AppProtocol, Service, View, Workload};
use culvert_routes::{HostHealth, ServicePort, TrafficPolicy};
use http::Version;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::host::Host;
use crate::workload::WorkloadState;

/// The pause between two looks for connections to close.
const SWEEP: Duration = Duration::from_millis(500);
/// How long a connection to an endpoint is kept unused.
const IDLE_TIME: Duration = Duration::from_secs(60);

thread_local! {
    /// A waypoint serves one workload.
    static CLUSTERS: RefCell<rc::Weak<Clusters>> = const { RefCell::new(rc::Weak::new()) };
}

/// By the hostname and port of a service, and an endpoint's uid.
type HealthMap = HashMap<(String, u16, Arc<str>), sync::Weak<HostHealth>>;
static HEALTH: LazyLock<Mutex<HealthMap>> = LazyLock::new(Mutex::default);

type Found = Result<Rc<Cluster<Host>>, Unroutable>;

/// A workload's uid, and the address at which it was dialled.
pub(super) type WorkloadPort = (Arc<str>, SocketAddr);

pub(super) struct Clusters {
    waypoint: Rc<WorkloadState>,
    receivers: RefCell<Receivers>,
    /// Rises whenever the mesh or the routes have changed.
    version: Cell<u64>,
    services: RefCell<HashMap<ServicePort, Entry>>,
    workloads: RefCell<HashMap<WorkloadPort, Entry>>,
}

struct Entry {
    found: Found,
    /// What it was worked out from.
    version: u64,
    /// Sweeps since a request last wanted it.
    idle: u32,
}

/// What a cluster is made of.
struct Members {
    hosts: Vec<Host>,
    version: Option<Version>,
    policy: TrafficPolicy,
}

impl Clusters {
    /// This worker's. They last while a connection holds them, or they hold a connection.
    pub(super) fn of(waypoint: &Rc<WorkloadState>) -> Rc<Self> {
        CLUSTERS.with_borrow_mut(|held| {
            held.upgrade().unwrap_or_else(|| {
                let clusters = Rc::new(Self {
                    waypoint: waypoint.clone(),
                    receivers: waypoint.local.receivers.clone().into(),
                    version: Cell::new(0),
                    services: RefCell::default(),
                    workloads: RefCell::default(),
                });
                *held = Rc::downgrade(&clusters);
                spawn_local(clusters.clone().sweep());
                clusters
            })
        })
    }

    pub(super) fn service(&self, port: &ServicePort) -> Found {
        self.get(&self.services, port, Self::of_service)
    }

    pub(super) fn workload(&self, port: &WorkloadPort) -> Found {
        self.get(&self.workloads, port, Self::of_workload)
    }

    fn get<K: Clone + Eq + Hash>(
        &self,
        entries: &RefCell<HashMap<K, Entry>>,
        key: &K,
        members: fn(&Self, &View, &K) -> Result<Members, Unroutable>,
    ) -> Found {
        let (version, entries) = (self.version(), &mut *entries.borrow_mut());
        let entry = match entries.get_mut(key) {
            Some(entry) => entry,
            None => entries.entry(key.clone()).or_insert(Entry {
                found: Err(Unroutable::Unknown),
                version: u64::MAX,
                idle: 0,
            }),
        };
        entry.refresh(version, || {
            members(self, &self.waypoint.local.receivers.view(), key)
        });
        entry.idle = 0;
        entry.found.clone()
    }

    fn version(&self) -> u64 {
        let Receivers {
            snapshot, registry, ..
        } = &mut *self.receivers.borrow_mut();
        if [snapshot.has_changed(), registry.has_changed()]
            .iter()
            .any(|it| matches!(it, Ok(true)))
        {
            snapshot.mark_unchanged();
            registry.mark_unchanged();
            self.version.update(|version| version + 1);
        }
        self.version.get()
    }

    fn of_service(&self, view: &View, key: &ServicePort) -> Result<Members, Unroutable> {
        let is_exported = |it: &Service| it.is_exported_to(&key.namespace);
        let elsewhere = || view.service_named_among(&key.hostname, is_exported);
        let service = (view.registry().service(&key.namespace, &key.hostname))
            .or_else(|| key.is_any_namespace.then(elsewhere).flatten())
            .filter(|it| it.ports.contains_key(&key.port))
            .ok_or(Unroutable::Unknown)?;
        Ok(Members {
            hosts: hosts(&self.waypoint, view, service, key.port)?,
            policy: traffic_policy(view, service, key.port),
            version: match service.app_protocol(key.port) {
                Some(AppProtocol::Http1) => Some(Version::HTTP_11),
                Some(AppProtocol::Http2) => Some(Version::HTTP_2),
                Some(AppProtocol::Tcp) | None => None,
            },
        })
    }

    fn of_workload(
        &self,
        view: &View,
        (uid, address): &WorkloadPort,
    ) -> Result<Members, Unroutable> {
        let host = Host {
            waypoint: self.waypoint.clone(),
            endpoint: view
                .registry()
                .workload(uid)
                .ok_or(Unroutable::Unknown)?
                .clone(),
            port: address.port(),
            service: None,
            family_of: address.ip(),
        };
        Ok(Members {
            hosts: vec![host],
            version: None,
            policy: TrafficPolicy::default(),
        })
    }

    /// Closes the connections that are idle or lead to a departed endpoint, until nothing is left.
    async fn sweep(self: Rc<Self>) {
        loop {
            sleep(SWEEP).await;
            let left = self.sweep_map(&self.services, Self::of_service)
                + self.sweep_map(&self.workloads, Self::of_workload);
            if left == 0 && Rc::strong_count(&self) == 1 {
                return;
            }
        }
    }

    fn sweep_map<K>(
        &self,
        entries: &RefCell<HashMap<K, Entry>>,
        members: fn(&Self, &View, &K) -> Result<Members, Unroutable>,
    ) -> usize {
        // A drain waits for the tunnels that idle connections are in.
        let limit = if self.waypoint.drain.is_cancelled() {
            SWEEP
        } else {
            IDLE_TIME
        };
        let (version, entries) = (self.version(), &mut *entries.borrow_mut());
        entries.retain(|key, entry| {
            entry.refresh(version, || {
                members(self, &self.waypoint.local.receivers.view(), key)
            });
            entry.idle = entry.idle.saturating_add(1);
            let endpoints = entry.found.iter().flat_map(|it| it.endpoints());
            endpoints.filter(|it| it.close_idle(limit)).count() > 0
                || SWEEP * entry.idle < IDLE_TIME
        });
        entries.len()
    }
}

impl Entry {
    /// Endpoints that have stayed the same keep their connections.
    fn refresh(&mut self, version: u64, members: impl FnOnce() -> Result<Members, Unroutable>) {
        if std::mem::replace(&mut self.version, version) == version {
            return;
        }
        let known = self.found.iter().flat_map(|it| it.endpoints());
        let known = HashMap::<_, _>::from_iter(known.map(|it| (&it.host.endpoint.uid, it)));
        let endpoint = |host: Host| match known.get(&host.endpoint.uid) {
            Some(&endpoint) if endpoint.host.is_same(&host) => endpoint.clone(),
            _ => {
                let (weight, health) = (host.endpoint.capacity, shared_health(&host));
                Rc::new(Endpoint::new(host, weight, health))
            }
        };
        self.found = members().map(
            |Members {
                 hosts,
                 version,
                 policy,
             }| {
                let endpoints = hosts.into_iter().map(endpoint);
                Rc::new(Cluster::new(endpoints, version, policy.outlier_detection))
            },
        );
    }
}

/// The endpoints that may be chosen for a port of `service`.
pub(super) fn hosts(
    waypoint: &Rc<WorkloadState>,
    view: &View,
    service: &Arc<Service>,
    port: u16,
) -> Result<Vec<Host>, Unroutable> {
    if traffic_policy(view, service, port).originates_tls {
        return Err(Unroutable::NeedsTls);
    }
    let own = view.local().addresses.first();
    let family_of = *own
        .or(service.vips.first().map(|(_, ip)| ip))
        .ok_or(Unroutable::Unknown)?;
    let host = |(endpoint, target): (&Arc<Workload>, _)| Host {
        waypoint: waypoint.clone(),
        endpoint: endpoint.clone(),
        port: target,
        service: Some((service.clone(), port)),
        family_of,
    };
    Ok(view.usable_endpoints(service, port).map(host).collect())
}

fn traffic_policy(view: &View, service: &Service, port: u16) -> TrafficPolicy {
    let name = (&*service.name.namespace, &*service.name.hostname);
    (view.routes()).map_or_else(TrafficPolicy::default, |it| it.traffic_policy(name, port))
}

/// The record that every worker keeps for `host`.
fn shared_health(host: &Host) -> Arc<HostHealth> {
    let Some((service, port)) = &host.service else {
        return Arc::default();
    };
    let mut all = HEALTH.lock().unwrap_or_else(PoisonError::into_inner);
    if all.len() == all.capacity() {
        all.retain(|_, health| health.strong_count() > 0);
        // With as many places free as taken, the next pass is as many endpoints away.
        let live = all.len();
        all.reserve(live);
    }
    let key = (
        service.name.hostname.clone(),
        *port,
        host.endpoint.uid.clone(),
    );
    let held = all.entry(key).or_default();
    let health = held.upgrade().unwrap_or_default();
    *held = Arc::downgrade(&health);
    health
}
