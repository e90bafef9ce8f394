//! Following the policies and the local YAML, and building snapshots from them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_mesh::{Profile, ProfileFields, Registry, Snapshot, Workload};
use culvert_policy::input::{self, File};
use culvert_policy::{Diagnostics, Engine, Options, RemoteKeys, Resources};
use tracing::warn;

use crate::health::Reload;
use crate::watch::Watch;
use crate::{LocalYaml, MeshSource, Sources, local};

pub(crate) struct Configuration {
    sources: Arc<Sources>,
    watch: Watch,
    hasher: RandomState,
    /// Stands for the inputs in force, which may be too large to keep.
    digest: u64,
    pub(crate) current: Built,
}

/// A snapshot that has no remote JWT keys yet, and where to get them.
pub(crate) struct Built {
    pub(crate) snapshot: Snapshot,
    pub(crate) registry: Arc<Registry>,
    pub(crate) remote_keys: Vec<RemoteKeys>,
    /// The policy files that had any text.
    filled: Vec<String>,
}

impl Configuration {
    pub(crate) fn load(sources: Sources, id: &SpiffeId) -> Result<Self, Diagnostics> {
        let yaml = match &sources.mesh {
            MeshSource::Local(LocalYaml::File(path), _) => Some(path),
            _ => None,
        };
        let watch = Watch::new(sources.policy.path.iter().chain(yaml).cloned());
        let inputs = Inputs::read(&sources, id)?;
        let hasher = RandomState::new();
        Ok(Self {
            digest: inputs.digest(&hasher),
            current: inputs.build(&sources)?,
            sources: Arc::new(sources),
            watch,
            hasher,
        })
    }

    pub(crate) fn exposure(&self) -> Arc<culvert_mesh::Exposure> {
        self.sources.exposure.clone().into()
    }

    /// Builds again at the next poll, because the workload's identity has changed.
    pub(crate) fn invalidate(&mut self) {
        self.watch.forget();
    }

    /// `None` if there was nothing to read.
    pub(crate) async fn poll(&mut self, id: &SpiffeId) -> Option<Result<Reload, String>> {
        Some(match self.watch.poll(|| Inputs::read(&self.sources, id))? {
            Ok(inputs) => self.replace(inputs).await,
            Err(problems) => Err(summary(&problems)),
        })
    }

    async fn replace(&mut self, inputs: Inputs) -> Result<Reload, String> {
        let digest = inputs.digest(&self.hasher);
        if digest == self.digest {
            return Ok(Reload::Same);
        }
        // `generate > policy.yaml` empties the file first, and leaves it so if the command fails.
        let mut files = inputs.policies.iter();
        if let Some(file) =
            files.find(|file| is_blank(file) && self.current.filled.contains(&file.name))
        {
            return Err(format!(
                "{}: the file has become empty; to remove its policies, delete it or leave a comment in it",
                file.name
            ));
        }
        // A large policy takes seconds to compile, and readiness must answer meanwhile.
        let sources = self.sources.clone();
        let built = tokio::task::spawn_blocking(move || inputs.build(&sources)).await;
        self.current = built
            .map_err(|panic| panic.to_string())?
            .map_err(|problems| summary(&problems))?;
        self.digest = digest;
        Ok(Reload::Applied)
    }
}

fn is_blank(file: &File) -> bool {
    file.text().is_ok_and(|text| text.trim_start().is_empty())
}

/// The first few problems, on one line.
fn summary(problems: &Diagnostics) -> String {
    problems
        .iter()
        .take(5)
        .map(|problem| problem.one_line())
        .collect::<Vec<_>>()
        .join("; ")
}

struct Inputs {
    id: SpiffeId,
    policies: Vec<File>,
    local: Option<File>,
}

impl Inputs {
    fn read(sources: &Sources, id: &SpiffeId) -> Result<Self, Diagnostics> {
        let local = match &sources.mesh {
            MeshSource::Standalone { .. } => None,
            MeshSource::Local(LocalYaml::File(path), _) => Some(File::read(path)?),
            MeshSource::Local(LocalYaml::Inline(text), _) => {
                Some(File::new("LOCAL_XDS", text.as_str()))
            }
        };
        let policies = sources
            .policy
            .path
            .as_deref()
            .map(input::read_path)
            .transpose()?;
        Ok(Self {
            id: id.clone(),
            policies: policies.unwrap_or_default(),
            local,
        })
    }

    fn digest(&self, hasher: &RandomState) -> u64 {
        let files = self
            .policies
            .iter()
            .chain(&self.local)
            .map(|file| (&file.name, &file.bytes));
        hasher.hash_one((&self.id, files.collect::<Vec<_>>()))
    }

    fn build(&self, sources: &Sources) -> Result<Built, Diagnostics> {
        let mesh = match (&sources.mesh, &self.local) {
            (MeshSource::Local(_, info), Some(file)) => local::load(file, info)?,
            (MeshSource::Standalone { name, namespace }, _) => {
                self.standalone(name.as_deref(), namespace.as_deref(), sources)
            }
            (MeshSource::Local(..), None) => {
                unreachable!("`read` gives the local YAML with its source")
            }
        };
        if mesh.local.identity != self.id {
            warn!(
                target: "reload",
                certificate = %self.id,
                workload = %mesh.local.identity,
                "the certificate is not for this workload's identity, so peers will refuse it"
            );
        }

        let source = &sources.policy;
        let defaults = Options::default();
        let options = Options {
            default_namespace: Some(mesh.namespace.clone()),
            root_namespace: source
                .root_namespace
                .clone()
                .unwrap_or(defaults.root_namespace),
            trust_domain: self.id.trust_domain().to_owned(),
            path_normalization: source.path_normalization,
        };
        let resources = Resources::parse(&self.policies, &options)?;
        for warning in resources.warnings().iter() {
            warn!(target: "policy", "{}", warning.one_line());
        }
        if let Some(path) = source.path.as_ref().filter(|_| resources.is_empty()) {
            warn!(target: "policy", path = %path.display(), "no Istio security resource found");
        }
        let has_selector = |file: &File| file.text().is_ok_and(|text| text.contains("matchLabels"));
        if source.labels.is_empty() && self.policies.iter().any(has_selector) {
            warn!(
                target: "policy",
                "the workload has no labels, so policies with a selector do not apply to it; \
                 set workload.labels or ISTIO_METAJSON_LABELS"
            );
        }
        let workload = culvert_policy::Workload {
            namespace: mesh.namespace,
            labels: source.labels.clone(),
            authorization_policies: mesh.local.policies.clone(),
        };
        if let Some(miss) = resources.miss(&workload) {
            warn!(target: "policy", "{miss}");
        }
        let engine = Engine::compile(&resources, &mesh.policies, &workload)?;
        let filled = self.policies.iter().filter(|file| !is_blank(file));
        Ok(Built {
            remote_keys: engine.remote_keys(),
            snapshot: Snapshot::new(mesh.local, sources.exposure.clone().into(), engine),
            registry: Arc::new(mesh.registry),
            filled: filled.map(|file| file.name.clone()).collect(),
        })
    }

    fn standalone(
        &self,
        name: Option<&str>,
        namespace: Option<&str>,
        sources: &Sources,
    ) -> local::Mesh {
        let name = name.unwrap_or(self.id.service_account());
        let namespace = namespace.unwrap_or(self.id.namespace());
        let label = |keys: [&str; 3]| {
            keys.iter()
                .find_map(|&key| sources.policy.labels.get(key))
                .map(String::as_str)
        };
        // Istio's rule for the canonical service and revision.
        let profile = Profile::new(ProfileFields {
            namespace,
            workload: name,
            app: label([
                "service.istio.io/canonical-name",
                "app.kubernetes.io/name",
                "app",
            ])
            .unwrap_or(name),
            version: label([
                "service.istio.io/canonical-revision",
                "app.kubernetes.io/version",
                "version",
            ])
            .unwrap_or("latest"),
            ..ProfileFields::default()
        });
        let workload = Workload {
            profile,
            ..Workload::new(name, self.id.clone())
        };
        local::Mesh {
            registry: Registry::default(),
            local: Arc::new(workload),
            namespace: namespace.to_owned(),
            policies: Vec::new(),
        }
    }
}
