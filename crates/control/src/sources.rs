//! Where a proxy's configuration comes from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use culvert_mesh::Exposure;
use culvert_policy::PathNormalization;

/// Everything that [`Control`](crate::Control) reads.
#[derive(Debug, Clone)]
pub struct Sources {
    /// The folder of the workload's certificate, key and roots.
    pub cert_dir: PathBuf,
    /// The local workload and its peers.
    pub mesh: MeshSource,
    /// The ports that callers may reach.
    pub exposure: Exposure,
    /// Istio's security resources.
    pub policy: PolicySource,
}

/// Where workloads and services come from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MeshSource {
    /// Only the local workload is known.
    Standalone {
        /// Its name, if not its certificate's service account.
        name: Option<String>,
        /// Its namespace, if not its certificate's.
        namespace: Option<String>,
    },
    /// ztunnel's local YAML, and which of its workloads is the local one.
    Local(LocalYaml, WorkloadInfo),
}

/// ztunnel's local YAML.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LocalYaml {
    /// A file, which is followed.
    File(PathBuf),
    /// The text of `LOCAL_XDS`.
    Inline(String),
}

/// The three names that pick out a workload.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkloadInfo {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's service account.
    pub service_account: String,
}

/// Istio's security resources, and how to apply them.
#[derive(Debug, Clone)]
pub struct PolicySource {
    /// A file or folder, which is followed.
    pub path: Option<PathBuf>,
    /// The local workload's labels, for selectors.
    pub labels: BTreeMap<String, String>,
    /// The namespace whose policies apply everywhere, if not Istio's default.
    pub root_namespace: Option<String>,
    /// How request paths are cleaned before they are judged.
    pub path_normalization: PathNormalization,
    /// How often remote JWT keys are fetched again.
    pub jwks_refresh: Duration,
}

impl Default for PolicySource {
    fn default() -> Self {
        Self {
            path: None,
            labels: BTreeMap::new(),
            root_namespace: None,
            path_normalization: PathNormalization::default(),
            jwks_refresh: Duration::from_secs(5 * 60),
        }
    }
}
