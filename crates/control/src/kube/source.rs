//! Where the API server is, and what is taken from it.

use std::path::PathBuf;
use std::time::Duration;

use http::uri::Authority;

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
    /// The `metadata.uid` of the one pod that is served, if that is known.
    pub pod_uid: Option<String>,
    /// istiod's revision. Resources labelled `istio.io/rev` for another one are left out.
    pub revision: String,
    /// istiod's namespace, which holds its MeshConfig.
    pub istio_namespace: String,
    /// The ConfigMap that istiod reads before its revision's own, if there is one.
    pub shared_mesh_config: Option<String>,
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
            pod_uid: None,
            revision: "default".to_owned(),
            istio_namespace: "istio-system".to_owned(),
            shared_mesh_config: None,
            watch_time: Duration::from_secs(120),
            patience: Duration::from_secs(30),
        }
    }

    /// The ConfigMaps that hold the MeshConfig, in the order in which they are applied.
    pub(super) fn mesh_config_maps(&self) -> impl Iterator<Item = String> {
        let own = match &*self.revision {
            "default" => "istio".to_owned(),
            revision => format!("istio-{revision}"),
        };
        self.shared_mesh_config.clone().into_iter().chain([own])
    }
}
