//! The mirrored collections, and what they mean for one pod.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use culvert_mesh::Workload;
use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::{Options, Target, ztunnel};
use culvert_routes::Resource;

use super::kind::Labels;
use super::kind::mesh_config::MeshConfig;
use super::kind::peer::PeerAuthentication;
use super::kind::pod::Pod;
use super::kind::policy::{AuthorizationPolicy, Policy, RequestAuthentication};
use super::kind::service::Service;
use super::kind::traffic::Traffic;
use super::reflector::Stores;

/// The cluster's policies and one node's pods, at one moment.
#[derive(Debug)]
pub struct Cluster {
    pub(super) authorizations: Stores<AuthorizationPolicy>,
    pub(super) authentications: Stores<RequestAuthentication>,
    pub(super) peers: Stores<PeerAuthentication>,
    pub(super) services: Stores<Service>,
    pub(super) pods: Stores<Pod>,
    pub(super) mesh: Option<MeshConfig>,
    pub(super) has_current_mesh: bool,
    /// A waypoint's routes and the like, by namespace and kind.
    pub(super) traffic: Vec<Stores<Traffic>>,
    /// If the watch is not on all namespaces, those that have been listed, each with whether its
    /// AuthorizationPolicies are up to date.
    pub(super) namespaces: Option<BTreeMap<String, bool>>,
    pub(super) targeted: OnceLock<BTreeMap<Target, Vec<Arc<PolicyFile>>>>,
}

/// What the Kubernetes API holds for one pod.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodPolicies {
    /// The pod's labels.
    pub labels: Labels,
    /// One JSON file for each AuthorizationPolicy and RequestAuthentication that selects the pod,
    /// not yet checked. A resource keeps its `Arc` for as long as its meaning is unchanged.
    pub documents: Vec<Arc<PolicyFile>>,
    /// `namespace/name` of each AuthorizationPolicy among them: the copies from istiod to drop.
    pub replaces: BTreeSet<String>,
    /// Policies that take the place of what the watch has missed.
    pub stand_ins: Vec<Arc<ztunnel::Policy>>,
    /// Whether callers may be refused for lack of what the watch has missed.
    pub fails_closed: bool,
}

impl Cluster {
    /// A pod's labels, if they are known. Without its `uid`, a lost watch could not tell it from a
    /// departed pod of the same name.
    pub fn labels(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<&Arc<Labels>> {
        let pod = self.pods.store.get(namespace, name)?;
        let is_same = uid.map_or(self.pods.is_current, |uid| uid == pod.uid);
        is_same.then_some(&pod.labels)
    }

    /// The resources that select a pod of `namespace` with these labels.
    pub fn select(&self, namespace: &str, root_namespace: &str, labels: &Labels) -> PodPolicies {
        let mut found = PodPolicies {
            labels: labels.clone(),
            ..PodPolicies::default()
        };
        for (name, resource) in self.authorizations(namespace, root_namespace) {
            if resource.policy.selects(labels) {
                found.documents.push(resource.policy.document.clone());
                found.replaces.insert(name);
            }
        }
        let selecting = self.authentications(namespace, root_namespace);
        let selecting = selecting.filter(|it| it.selects(labels));
        (found.documents).extend(selecting.map(|it| it.document.clone()));
        found
    }

    /// The AuthorizationPolicies that a pod of `namespace` could be selected by, as `namespace/name`.
    pub(super) fn authorizations<'a>(
        &'a self,
        namespace: &'a str,
        root_namespace: &'a str,
    ) -> impl Iterator<Item = (String, &'a AuthorizationPolicy)> {
        let namespaces = BTreeSet::from([root_namespace, namespace]).into_iter();
        namespaces.flat_map(|namespace| {
            let held = self.authorizations.store.within(namespace);
            held.map(move |(name, resource)| (format!("{namespace}/{name}"), resource))
        })
    }

    /// The RequestAuthentications, likewise.
    pub(super) fn authentications<'a>(
        &'a self,
        namespace: &'a str,
        root_namespace: &'a str,
    ) -> impl Iterator<Item = &'a Policy> {
        let namespaces = BTreeSet::from([root_namespace, namespace]).into_iter();
        let held = namespaces.flat_map(|namespace| self.authentications.store.within(namespace));
        held.map(|(_, resource)| &resource.0)
    }

    /// The AuthorizationPolicies with `targetRefs`, and what those name. They are of any namespace,
    /// since any may bind a ServiceEntry to a gateway.
    pub fn for_gateways(&self) -> impl Iterator<Item = (&Arc<PolicyFile>, &[Target])> {
        let all = self.authorizations.store.all().map(|it| &it.policy);
        all.filter(|it| !it.targets.is_empty())
            .map(|it| (&it.document, &it.targets[..]))
    }

    /// The RequestAuthentications, likewise.
    pub(crate) fn authentications_for_waypoints(
        &self,
    ) -> impl Iterator<Item = (&Arc<PolicyFile>, &[Target])> {
        let all = self.authentications.store.all().map(|it| &it.0);
        all.filter(|it| !it.targets.is_empty())
            .map(|it| (&it.document, &it.targets[..]))
    }

    /// Both kinds, under each of their targets.
    pub(crate) fn targeted(&self) -> &BTreeMap<Target, Vec<Arc<PolicyFile>>> {
        self.targeted.get_or_init(|| {
            let mut all = BTreeMap::<_, Vec<_>>::new();
            for (document, targets) in self
                .for_gateways()
                .chain(self.authentications_for_waypoints())
            {
                for target in targets {
                    all.entry(target.clone())
                        .or_default()
                        .push(document.clone());
                }
            }
            all
        })
    }

    /// A waypoint's routes, and the other resources that may bear on its traffic.
    pub(crate) fn traffic(&self) -> impl Iterator<Item = &Arc<Resource>> {
        let all = self.traffic.iter().flat_map(|it| it.store.all());
        all.map(|it| &it.resource)
    }

    /// Whether the resources of `namespace` have been listed.
    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.namespaces.iter().all(|it| it.contains_key(namespace))
    }

    /// Whether the watch on the AuthorizationPolicies of `namespace` is lost.
    pub(super) fn has_lost(&self, namespace: &str) -> bool {
        match &self.namespaces {
            Some(listed) => listed.get(namespace) == Some(&false),
            None => !self.authorizations.is_current,
        }
    }

    /// The namespaces whose policies are too large to hold, and so unknown.
    pub fn evicted(&self) -> impl Iterator<Item = &str> {
        let policies = self.authorizations.store.evicted();
        let traffic = self.traffic.iter().flat_map(|it| it.store.evicted());
        let all = policies.union(self.authentications.store.evicted());
        all.chain(traffic).map(|name| &**name)
    }

    /// The mesh's root namespace, if it has a MeshConfig.
    pub(crate) fn root_namespace(&self) -> Option<String> {
        self.mesh.as_ref().map(MeshConfig::root_namespace)
    }

    /// Puts the mesh's settings in `options`.
    pub fn configure(&self, options: &mut Options) {
        self.mesh.as_ref().inspect(|mesh| mesh.apply(options));
    }

    /// Whether a workload's PeerAuthentication makes it STRICT, and the ports on which it says
    /// otherwise. `None` if that is not known for sure.
    pub(crate) fn peer_authentication(
        &self,
        namespace: &str,
        name: &str,
        root_namespace: &str,
    ) -> Option<(bool, Vec<u16>)> {
        let store = Some(&self.peers.store).filter(|_| self.peers.is_current)?;
        let own = store.get(namespace, name)?;
        let inherited = |namespace| {
            let general = store.within(namespace).filter(|(_, it)| !it.has_selector);
            general.min_by_key(|(_, it)| &it.created)?.1.is_strict
        };
        let is_strict = (own.is_strict)
            .or_else(|| inherited(namespace))
            .or_else(|| inherited(root_namespace))
            .unwrap_or(store.evicted().contains(root_namespace));
        let exceptions = own.ports.iter().filter(|(_, mode)| **mode != is_strict);
        Some((is_strict, exceptions.map(|(&port, _)| port).collect()))
    }

    /// The Gateway that istiod knows by this name, which is that of its Service.
    pub(crate) fn gateway_behind(&self, named: &Target) -> Target {
        let service = self.services.store.get(&named.namespace, &named.name);
        let name = service.and_then(|it| it.gateway.as_ref());
        Target::new(&named.kind, &named.namespace, name.unwrap_or(&named.name))
    }

    /// The ports that this Service declares TCP.
    pub(crate) fn tcp_ports_of(&self, service: &Target) -> BTreeSet<u16> {
        let service = self.services.store.get(&service.namespace, &service.name);
        service.map(|it| it.tcp_ports.clone()).unwrap_or_default()
    }

    /// The workload's ports that are declared TCP by every Service that leads to them.
    pub(crate) fn tcp_ports(&self, workload: &Workload) -> BTreeSet<u16> {
        let mut ports = BTreeMap::new();
        for (host, targets) in &workload.services {
            let name = host.hostname.split_once('.');
            let name =
                name.filter(|(_, rest)| rest.starts_with(&format!("{}.svc.", host.namespace)));
            let service = name.and_then(|(name, _)| self.services.store.get(&host.namespace, name));
            for (port, &target) in targets {
                let is_tcp = service.is_some_and(|it| it.tcp_ports.contains(port));
                *ports.entry(target).or_insert(true) &= is_tcp;
            }
        }
        ports.retain(|_, is_tcp| *is_tcp);
        ports.into_keys().collect()
    }

    /// False while a watch is lost that bears on which AuthorizationPolicies select a pod.
    pub(crate) fn can_select(&self) -> bool {
        self.authorizations.is_current && self.pods.is_current
    }

    /// False while a watch is lost, so that changes may have been missed.
    pub fn is_current(&self) -> bool {
        self.can_select()
            && self.authentications.is_current
            && self.has_current_mesh
            && self.traffic.iter().all(|it| it.is_current)
    }
}
