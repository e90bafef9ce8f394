//! A waypoint's routes, kept in step with the services that istiod binds to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use culvert_mesh::service_entry::PolicyFile;
use culvert_mesh::{Registry, Workload};
use culvert_policy::{Options, Resources, Target};
use culvert_routes::{BoundService, Problem, Resource, Routes, Waypoint};
use culvert_yaml::Diagnostics;

use crate::kube::Cluster;
use crate::policy_files::read_routes;
use crate::{Sources, WaypointSource};

/// Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct WaypointState {
    /// The routes and the like among the operator's files.
    from_files: Arc<[Arc<Resource>]>,
    /// What the policies among those files are aimed at.
    policy_targets: Arc<[Target]>,
    /// A warning for each name in those files that leads nowhere.
    pub(crate) strays: Arc<BTreeSet<String>>,
    /// It outlasts its removal from the mesh, as a terminating pod does.
    local: Option<Arc<Workload>>,
    /// What `routes` were compiled from.
    resources: Arc<[Arc<Resource>]>,
    pub(crate) routes: Arc<Routes>,
    /// The namespaces that must be watched, and how many of them have yet to be listed.
    pub(crate) namespaces: Arc<BTreeSet<String>>,
    pub(crate) awaited: usize,
}

impl WaypointState {
    /// Reads the operator's files, and fails on a route that could not be served as it is written.
    pub(crate) fn read(
        &mut self,
        files: &[Arc<PolicyFile>],
        options: &Options,
        namespace: &str,
    ) -> Result<(), Diagnostics> {
        self.from_files = read_routes(files, namespace)?.into();
        let (policies, _) = Resources::parse_for(files, options, &Default::default())?;
        self.policy_targets = policies.targets().into_iter().cloned().collect();
        Ok(())
    }

    /// Compiles the routes again if anything that they depend on has changed, and tells whether it has.
    pub(crate) fn update(
        &mut self,
        (registry, cluster): (&Registry, Option<&Cluster>),
        root_namespace: String,
        (sources, source): (&Sources, &WaypointSource),
    ) -> bool {
        let found = (sources.workload.iter()).find_map(|it| sources.find(it, registry));
        self.local = found.or(self.local.as_ref()).cloned();
        let mut services = (self.local.as_ref()).map_or(Vec::new(), |it| registry.bound_to(it));

        let theirs = services.iter().map(|it| &it.target.namespace);
        let namespaces = theirs.chain([&source.namespace, &root_namespace]);
        self.namespaces = Arc::new(namespaces.cloned().collect());
        let is_known = |namespace: &str| {
            sources.policy.kube.is_none() || cluster.is_some_and(|it| it.covers(namespace))
        };
        self.awaited = self.namespaces.iter().filter(|it| !is_known(it)).count();
        services.retain(|it| is_known(&it.target.namespace));

        if let Some(cluster) = cluster {
            describe(&mut services, cluster);
        }
        let waypoint = Waypoint {
            namespace: source.namespace.clone(),
            name: source.name.clone(),
            root_namespace,
            domain: source.domain.clone(),
            services,
        };
        if self.local.is_some() && self.awaited == 0 {
            self.strays = self.find_strays(&waypoint, registry).into();
        }
        let resources =
            || (self.from_files.iter()).chain(cluster.into_iter().flat_map(Cluster::traffic));
        let is_same = resources()
            .map(Arc::as_ptr)
            .eq(self.resources.iter().map(Arc::as_ptr));
        if is_same && waypoint == *self.routes.waypoint() {
            return false;
        }
        self.resources = resources().cloned().collect();
        self.routes = Arc::new(Routes::compile(&self.resources, waypoint));
        true
    }

    fn find_strays(&self, waypoint: &Waypoint, registry: &Registry) -> BTreeSet<String> {
        let has_port = |namespace: &str, hostname: &str, port: u64| {
            let service = registry.service(namespace, hostname);
            service.is_some_and(|it| it.ports.keys().any(|&own| u64::from(own) == port))
        };
        let of_routes = self.from_files.iter().flat_map(|route| {
            let strays = waypoint.stray_references(route, has_port).into_iter();
            strays.map(move |stray| format!("{route}: {stray}"))
        });
        let targets = (self.policy_targets.iter()).filter(|it| !waypoint.answers_for(it));
        let of_policies = targets.map(|target| {
            format!("a policy targets {target}, which this waypoint does not serve, and so has no effect")
        });
        of_routes.chain(of_policies).collect()
    }

    /// The problems that `old` did not have.
    pub(crate) fn problems_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = &'a Problem> {
        let key = |it: &'a Problem| {
            (
                it.resource.to_string(),
                &it.resource.metadata.uid,
                &it.message,
            )
        };
        let is_new = !Arc::ptr_eq(&self.routes, &old.routes);
        let [before, now] = [old, self].map(|it| if is_new { it.routes.problems() } else { &[] });
        let before = BTreeSet::from_iter(before.iter().map(key));
        now.iter().filter(move |it| !before.contains(&key(it)))
    }
}

/// Adds what istiod does not send: which services are ServiceEntries, and their database ports.
fn describe(services: &mut [BoundService], cluster: &Cluster) {
    let entries = cluster.traffic().filter(|it| it.kind == "ServiceEntry");
    let entries =
        BTreeMap::from_iter(entries.map(|it| ((&*it.metadata.namespace, &*it.metadata.name), it)));
    for service in &mut *services {
        if service.target.kind == "Service" {
            service.tcp_ports = cluster.tcp_ports_of(&service.target);
        }
        if let Some(&entry) = entries.get(&(&service.target.namespace, &service.target.name)) {
            service.take_entry(entry);
        }
    }
    services.sort();
}
