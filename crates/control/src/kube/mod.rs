//! Whole policies from the Kubernetes API, with the HTTP and JWT rules that istiod strips.
//!
//! Collections are mirrored by `list` and `watch` alone: Istio's three security resources, its
//! MeshConfig, the labels of one node's pods, and the protocols that Services declare. A waypoint
//! mirrors the policies and the routes of a few namespaces.

mod client;
mod cluster;
mod collection;
pub(crate) mod events;
mod kind;
mod mesh_config;
mod namespaces;
mod reflector;
mod role_bindings;
mod source;
mod stale;
mod store;
mod unconfirmed;

use std::sync::Arc;

use tokio::sync::watch;

pub use self::cluster::{Cluster, PodPolicies};
use self::collection::Collection;
pub use self::kind::Labels;
pub(crate) use self::kind::policy::is_only_reported;
use self::mesh_config::MeshConfigWatch;
pub(crate) use self::namespaces::follow_namespaces;
use self::reflector::Reflectors;
pub use self::role_bindings::bind_waypoints;
pub use self::source::KubeSource;
pub(crate) use self::unconfirmed::Unconfirmed;

/// Follows the cluster for ever.
///
/// Publishes nothing until every collection has been listed, and then each change. While a watch
/// is lost, what it last saw stays, and [`Cluster::is_current`] is false. A connection can be dead
/// for most of a minute before that shows, so each change of `probes` has the watches renewed.
pub async fn follow(
    source: KubeSource,
    probes: watch::Receiver<()>,
    cluster: watch::Sender<Option<Arc<Cluster>>>,
) {
    let security = |name| Collection::at(format!("/apis/security.istio.io/v1/{name}"));
    let (mut reflectors, mut changes) = Reflectors::new(&source, probes);
    let authorizations = reflectors.add(security("authorizationpolicies"));
    let authentications = reflectors.add(security("requestauthentications"));
    let peers = reflectors.add(security("peerauthentications"));
    let services = reflectors.add(Collection::at("/api/v1/services".to_owned()));
    let pods = Collection::at("/api/v1/pods".to_owned());
    let pods = reflectors.add(pods.with_field("spec.nodeName", &source.node));
    let mut mesh = MeshConfigWatch::start(&mut reflectors, &source);
    let mut combine = || {
        let (mesh, has_current_mesh) = mesh.latest(&source)?;
        Some(Cluster {
            mesh,
            has_current_mesh,
            traffic: Vec::new(),
            namespaces: None,
            targeted: Default::default(),
            authorizations: authorizations.borrow().clone()?,
            authentications: authentications.borrow().clone()?,
            peers: peers.borrow().clone()?,
            services: services.borrow().clone()?,
            pods: pods.borrow().clone()?,
        })
    };
    let publish = async {
        while changes.changed().await.is_ok() {
            if let Some(combined) = combine() {
                cluster.send_replace(Some(Arc::new(combined)));
            }
        }
    };
    tokio::select! {
        never = reflectors.run() => match never {},
        () = publish => {}
    }
}
