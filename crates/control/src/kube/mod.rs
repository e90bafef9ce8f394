//! Whole policies from the Kubernetes API, with the HTTP and JWT rules that istiod strips.
//!
//! Three collections are mirrored, by `list` and `watch` alone: every AuthorizationPolicy, every
//! RequestAuthentication, and the labels of one node's pods.

mod client;
mod cluster;
mod kind;
mod mirror;
mod store;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::uri::Authority;
use tokio::sync::watch;

pub use self::cluster::{Cluster, PodPolicies};
use self::kind::{Authentications, Authorizations, Pods};
use self::mirror::mirror;

/// How to reach the API server, and what to take from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KubeSource {
    /// The server's host and port. It is always spoken to over TLS.
    pub address: Authority,
    /// The roots that the server's certificate must lead to. Read for each request.
    pub ca_file: PathBuf,
    /// The bearer token. Read for each request, since the kubelet replaces it.
    pub token_file: PathBuf,
    /// The node whose pods are followed.
    pub node: String,
    /// istiod's revision. Resources labelled `istio.io/rev` for another one are left out.
    pub revision: String,
    /// The least time that a watch is asked to last. Each asks for up to twice as much, so that
    /// the nodes of a cluster do not all come back together.
    pub watch_time: Duration,
    /// How long the server may take to answer, and how far it may overrun a watch's end.
    pub patience: Duration,
}

impl KubeSource {
    /// A source that reads `ca.crt` and `token` in `account_dir`, for istiod's default revision.
    pub fn new(address: Authority, account_dir: impl Into<PathBuf>, node: String) -> Self {
        let account_dir = account_dir.into();
        Self {
            address,
            ca_file: account_dir.join("ca.crt"),
            token_file: account_dir.join("token"),
            node,
            revision: "default".to_owned(),
            watch_time: Duration::from_secs(120),
            patience: Duration::from_secs(30),
        }
    }
}

/// Follows the cluster for ever.
///
/// Publishes nothing until all three collections have been listed, and then each change. While a
/// watch is lost, what it last saw stays, and [`Cluster::is_current`] is false.
pub async fn follow(source: KubeSource, cluster: watch::Sender<Option<Arc<Cluster>>>) {
    let (to_authorizations, mut authorizations) = watch::channel(None);
    let (to_authentications, mut authentications) = watch::channel(None);
    let (to_pods, mut pods) = watch::channel(None);
    let combine = async {
        loop {
            // The senders live as long as this future does.
            let _ = tokio::select! {
                changed = authorizations.changed() => changed,
                changed = authentications.changed() => changed,
                changed = pods.changed() => changed,
            };
            if let (Some(authorizations), Some(authentications), Some(pods)) = (
                authorizations.borrow_and_update().clone(),
                authentications.borrow_and_update().clone(),
                pods.borrow_and_update().clone(),
            ) {
                cluster.send_replace(Some(Arc::new(Cluster {
                    authorizations,
                    authentications,
                    pods,
                })));
            }
        }
    };
    tokio::select! {
        never = mirror::<Authorizations>(&source, to_authorizations) => match never {},
        never = mirror::<Authentications>(&source, to_authentications) => match never {},
        never = mirror::<Pods>(&source, to_pods) => match never {},
        () = combine => {}
    }
}
