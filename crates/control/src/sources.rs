//! Where a proxy's configuration comes from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use culvert_mesh::{InboundPorts, Registry, Workload, egress};
use culvert_policy::ext_authz::Providers;
use culvert_policy::{Options, PathNormalization, Strictness, TrustedProxies};

use crate::issuer::CaSource;
use crate::kube::KubeSource;
use crate::xds::XdsSource;

/// Everything that [`Control`](crate::Control) reads.
#[derive(Debug, Clone)]
pub struct Sources {
    /// Certificates, keys and roots.
    pub certificates: CertificateSource,
    /// A file of certificate revocation lists, which is followed.
    pub revocations: Option<PathBuf>,
    /// Workloads and services.
    pub mesh: MeshSource,
    /// Which of the mesh's workloads is served, if it is one.
    pub workload: Option<WorkloadInfo>,
    /// The name of the node, if its pods are served. They are added through the
    /// [`WorkloadManager`](crate::WorkloadManager).
    pub node: Option<String>,
    /// The ports that callers may reach.
    pub inbound_ports: InboundPorts,
    /// Istio's security resources.
    pub policy: PolicySource,
    /// What becomes of connections that leave the mesh.
    pub egress: Arc<egress::Settings>,
    /// Present if the proxy is a waypoint. It is then a gateway too.
    pub waypoint: Option<WaypointSource>,
}

/// What makes a proxy the waypoint of some services.
#[derive(Debug, Clone)]
pub struct WaypointSource {
    /// The namespace of its Gateway.
    pub namespace: String,
    /// The name of its Gateway.
    pub name: String,
    /// The cluster's domain.
    pub domain: String,
}

impl Sources {
    /// Whether ServiceEntries in the policy files are used. Only gateways and sidecars use them.
    pub(crate) fn reads_entries(&self) -> bool {
        self.egress.gateway_name.is_some() || self.workload.is_some()
    }

    /// The workload with these names. It is never found by address, which another pod may have had a
    /// moment ago.
    pub(crate) fn find<'a>(
        &self,
        info: &WorkloadInfo,
        registry: &'a Registry,
    ) -> Option<&'a Arc<Workload>> {
        let named = registry.workloads_named(&info.name).iter();
        let matching = named.filter(|workload| {
            let id = &workload.identity;
            id.namespace() == info.namespace && id.service_account() == info.service_account
        });
        // A WorkloadEntry, or another cluster's pod, can have the same names.
        (matching.filter(|workload| self.may_serve(workload)))
            .max_by_key(|workload| workload.is_pod())
    }

    /// False if istiod says that `workload` runs on another node than the one served.
    pub(crate) fn may_serve(&self, workload: &Workload) -> bool {
        let (ours, its) = (
            self.node.as_deref().unwrap_or_default(),
            &workload.locality.node,
        );
        !matches!(self.mesh, MeshSource::Xds(_)) || ours.is_empty() || its.is_empty() || ours == its
    }
}

/// Where certificates come from.
#[derive(Debug, Clone)]
pub enum CertificateSource {
    /// The folder of one workload's certificate, key and roots, which is followed.
    Folder(PathBuf),
    /// Istio's CA.
    Ca(CaSource),
}

/// Where workloads and services come from.
#[derive(Debug, Clone)]
pub enum MeshSource {
    /// Only the workload of the certificate folder is known.
    Standalone {
        /// Its name, if not its certificate's service account.
        name: Option<String>,
        /// Its namespace, if not its certificate's.
        namespace: Option<String>,
    },
    /// ztunnel's local YAML.
    Local(LocalYaml),
    /// istiod.
    Xds(Box<XdsSource>),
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
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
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
    /// Whether `labels` was given, if only as empty.
    pub states_labels: bool,
    /// The local workload's ports that are declared TCP.
    pub tcp_ports: BTreeSet<u16>,
    /// Other names of the mesh's trust domain.
    pub trust_domain_aliases: Vec<String>,
    /// The namespace whose policies apply everywhere, if not Istio's default.
    pub root_namespace: Option<String>,
    /// How request paths are cleaned before they are authorized.
    pub path_normalization: PathNormalization,
    /// How requests that can be read in several ways are authorized.
    pub strictness: Strictness,
    /// Whether a Service's policies hold only for callers that dial it through its waypoint.
    pub allows_waypoint_bypass: bool,
    /// Whose `x-forwarded-for` is believed.
    pub trusted_proxies: TrustedProxies,
    /// The protocols besides WebSocket to which an inspected request may upgrade.
    pub upgrades: Vec<String>,
    /// The external authorizers that CUSTOM policies can name, besides the MeshConfig's.
    pub providers: Providers,
    /// How often remote JWT keys are fetched again.
    pub jwks_refresh: Duration,
    /// The Kubernetes API, whose policies replace istiod's stripped copies.
    pub kube: Option<KubeSource>,
}

impl PolicySource {
    pub(crate) fn root_namespace(&self) -> String {
        (self.root_namespace.clone()).unwrap_or(Options::default().root_namespace)
    }

    /// False if a selector could pass the workload by only because nobody gave its labels.
    pub(crate) fn knows_labels(&self) -> bool {
        self.states_labels || !self.labels.is_empty() || self.kube.is_some()
    }

    /// What resources mean to a workload in `namespace`.
    pub fn options(&self, namespace: &str, trust_domain: &str) -> Options {
        Options {
            default_namespace: Some(namespace.to_owned()),
            root_namespace: self.root_namespace(),
            trust_domain: trust_domain.to_owned(),
            trust_domain_aliases: self.trust_domain_aliases.clone(),
            path_normalization: self.path_normalization,
            strictness: self.strictness,
            trusted_proxies: self.trusted_proxies.clone(),
            upgrades: self.upgrades.clone(),
            providers: Some(self.providers.clone()),
        }
    }
}

impl Default for PolicySource {
    fn default() -> Self {
        Self {
            path: None,
            labels: BTreeMap::new(),
            states_labels: false,
            tcp_ports: BTreeSet::new(),
            trust_domain_aliases: Vec::new(),
            root_namespace: None,
            path_normalization: PathNormalization::default(),
            strictness: Strictness::default(),
            allows_waypoint_bypass: false,
            trusted_proxies: TrustedProxies::default(),
            upgrades: Vec::new(),
            providers: Providers::default(),
            jwks_refresh: Duration::from_secs(5 * 60),
            kube: None,
        }
    }
}
