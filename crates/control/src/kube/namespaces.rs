//! A waypoint's watch, which covers only the namespaces that it has to do with.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;

use super::collection::Collection;
use super::kind::policy::{AuthorizationPolicy, RequestAuthentication};
use super::kind::service::Service;
use super::kind::traffic::Traffic;
use super::mesh_config::MeshConfigWatch;
use super::reflector::{Mirror, Reflectors, Stores};
use super::{Cluster, KubeSource};

const GATEWAY_API: &str = "gateway.networking.k8s.io";

/// Each collection that may bear on a waypoint's traffic, with its versions.
const TRAFFIC: [((&str, &str), &[&str]); 12] = [
    (("httproutes", GATEWAY_API), &["v1"]),
    (("grpcroutes", GATEWAY_API), &["v1", "v1alpha2"]),
    (("tcproutes", GATEWAY_API), &["v1", "v1alpha2"]),
    (("tlsroutes", GATEWAY_API), &["v1", "v1alpha2"]),
    (("backendtlspolicies", GATEWAY_API), &["v1", "v1alpha3"]),
    (("destinationrules", "networking.istio.io"), &["v1"]),
    (("serviceentries", "networking.istio.io"), &["v1"]),
    (("virtualservices", "networking.istio.io"), &["v1"]),
    (("envoyfilters", "networking.istio.io"), &["v1alpha3"]),
    (("wasmplugins", "extensions.istio.io"), &["v1alpha1"]),
    (("trafficextensions", "extensions.istio.io"), &["v1alpha1"]),
    (("telemetries", "telemetry.istio.io"), &["v1"]),
];

/// The watches of one namespace.
struct Namespace {
    authorizations: Mirror<AuthorizationPolicy>,
    authentications: Mirror<RequestAuthentication>,
    services: Mirror<Service>,
    traffic: Vec<Mirror<Traffic>>,
    /// A first list that follows a refusal does not count as current until it is being watched.
    has_synced: bool,
}

/// What they hold, once all have been listed.
struct Listed {
    authorizations: Stores<AuthorizationPolicy>,
    authentications: Stores<RequestAuthentication>,
    services: Stores<Service>,
    traffic: Vec<Stores<Traffic>>,
}

/// As [`follow`](super::follow), for the `wanted` namespaces. Nothing is published without the MeshConfig.
pub(crate) async fn follow_namespaces(
    source: KubeSource,
    mut wanted: watch::Receiver<BTreeSet<String>>,
    probes: watch::Receiver<()>,
    cluster: watch::Sender<Option<Arc<Cluster>>>,
) {
    let (mut reflectors, mut changes) = Reflectors::new(&source, probes);
    let mut mesh = MeshConfigWatch::start(&mut reflectors, &source);
    let mut watched = BTreeMap::new();
    loop {
        let names = wanted.borrow_and_update().clone();
        watched.retain(|name, _| names.contains(name));
        for name in names {
            (watched.entry(name))
                .or_insert_with_key(|name| Namespace::watch(name, &mut reflectors));
        }
        if let Some(combined) = combine(&mut watched, &mut mesh, &source) {
            cluster.send_replace(Some(Arc::new(combined)));
        }
        tokio::select! {
            never = reflectors.run() => match never {},
            _ = changes.changed() => {}
            Ok(()) = wanted.changed() => {}
        }
    }
}

fn combine(
    watched: &mut BTreeMap<String, Namespace>,
    mesh: &mut MeshConfigWatch,
    source: &KubeSource,
) -> Option<Cluster> {
    let (mesh, has_current_mesh) = mesh.latest(source)?;
    let listed = watched.iter_mut().filter_map(|(name, it)| {
        let listed = it.listed()?;
        Some(((name.clone(), listed.authorizations.is_current), listed))
    });
    let (namespaces, listed): (_, Vec<_>) = listed.unzip();
    Some(Cluster {
        authorizations: Stores::join(listed.iter().map(|it| it.authorizations.clone())),
        authentications: Stores::join(listed.iter().map(|it| it.authentications.clone())),
        services: Stores::join(listed.iter().map(|it| it.services.clone())),
        traffic: listed.into_iter().flat_map(|it| it.traffic).collect(),
        namespaces: Some(namespaces),
        peers: Stores::join([]),
        pods: Stores::join([]),
        mesh,
        has_current_mesh,
        targeted: Default::default(),
    })
}

impl Namespace {
    fn watch(name: &str, reflectors: &mut Reflectors) -> Self {
        let security = |plural| {
            Collection::at(format!(
                "/apis/security.istio.io/v1/namespaces/{name}/{plural}"
            ))
        };
        let traffic =
            TRAFFIC.map(|(kind, versions)| Collection::optional(kind, versions, Some(name)));
        Self {
            authorizations: reflectors.add(security("authorizationpolicies")),
            authentications: reflectors.add(security("requestauthentications")),
            services: reflectors.add(Collection::at(format!(
                "/api/v1/namespaces/{name}/services"
            ))),
            traffic: traffic.map(|it| reflectors.add(it)).into(),
            has_synced: false,
        }
    }

    fn listed(&mut self) -> Option<Listed> {
        let authorizations = self.authorizations.borrow().clone()?;
        self.has_synced |= authorizations.is_current;
        let traffic = self.traffic.iter().map(|it| it.borrow().clone());
        Some(Listed {
            authorizations: self.has_synced.then_some(authorizations)?,
            services: self.services.borrow().clone()?,
            authentications: self.authentications.borrow().clone()?,
            traffic: traffic.collect::<Option<_>>()?,
        })
    }
}
