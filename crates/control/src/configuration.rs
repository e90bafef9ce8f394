//! Following the policy files and the local YAML.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_mesh::egress::Egress;
use culvert_mesh::{Profile, ProfileFields, Registry, Workload};
use culvert_policy::input::{self, File};
use culvert_policy::{Diagnostics, Resources};
use tracing::warn;

use crate::watch::Watch;
use crate::world::World;
use crate::{LocalYaml, MeshSource, Sources, local};

pub(crate) struct Configuration {
    sources: Arc<Sources>,
    watch: Watch,
    hasher: RandomState,
    /// Stands for the files in force.
    digest: u64,
}

/// The files as they were read, not yet parsed.
pub(crate) struct Edit {
    sources: Arc<Sources>,
    /// The identity of the certificate folder, if there is one.
    id: Option<SpiffeId>,
    policies: Vec<File>,
    local: Option<File>,
    pub(crate) digest: u64,
}

impl Configuration {
    /// Reads the files into `world`.
    pub(crate) fn load(
        sources: Arc<Sources>,
        id: Option<&SpiffeId>,
        world: &mut World,
    ) -> Result<Self, Diagnostics> {
        let yaml = match &sources.mesh {
            MeshSource::Local(LocalYaml::File(path)) => Some(path),
            _ => None,
        };
        let watch = Watch::new(sources.policy.path.iter().chain(yaml).cloned());
        let hasher = RandomState::new();
        let edit = Edit::read(&sources, id, &hasher)?;
        let digest = edit.digest;
        edit.apply(world)?;
        Ok(Self {
            sources,
            watch,
            hasher,
            digest,
        })
    }

    /// Reads again at the next poll, because the workload's identity has changed.
    pub(crate) fn invalidate(&mut self) {
        self.watch.forget();
    }

    /// `None` if there was nothing to read, and `Ok(None)` if the files are those in force.
    pub(crate) fn poll(
        &mut self,
        id: Option<&SpiffeId>,
        world: &World,
    ) -> Option<Result<Option<Edit>, String>> {
        let read = || Edit::read(&self.sources, id, &self.hasher);
        let edit = match self.watch.poll(read)? {
            Ok(edit) if edit.digest == self.digest => return Some(Ok(None)),
            Ok(edit) => edit,
            Err(problems) => return Some(Err(summary(&problems))),
        };
        // `generate > policy.yaml` empties the file first, and leaves it so if the command fails.
        let had_text = |name: &str| {
            let mut held = world.documents.iter();
            held.any(|file| file.name == name && !is_blank(file))
        };
        let mut files = edit.policies.iter();
        Some(match files.find(|it| is_blank(it) && had_text(&it.name)) {
            Some(file) => Err(format!(
                "{}: the file has become empty; to remove its policies, delete it or leave a comment in it",
                file.name
            )),
            None => Ok(Some(edit)),
        })
    }

    /// Notes that an edit is now in force.
    pub(crate) fn accept(&mut self, digest: u64) {
        self.digest = digest;
    }
}

fn is_blank(file: &File) -> bool {
    file.text().is_ok_and(|text| text.trim_start().is_empty())
}

/// The first few problems, on one line.
pub(crate) fn summary(problems: &Diagnostics) -> String {
    problems
        .iter()
        .take(5)
        .map(|problem| problem.one_line())
        .collect::<Vec<_>>()
        .join("; ")
}

impl Edit {
    fn read(
        sources: &Arc<Sources>,
        id: Option<&SpiffeId>,
        hasher: &RandomState,
    ) -> Result<Self, Diagnostics> {
        let local = match &sources.mesh {
            MeshSource::Standalone { .. } | MeshSource::Xds(_) => None,
            MeshSource::Local(LocalYaml::File(path)) => Some(File::read(path)?),
            MeshSource::Local(LocalYaml::Inline(text)) => {
                Some(File::new("LOCAL_XDS", text.as_str()))
            }
        };
        let policies = sources.policy.path.as_deref().map(input::read_path);
        let policies = policies.transpose()?.unwrap_or_default();
        let files = policies.iter().chain(&local);
        let files = Vec::from_iter(files.map(|file| (&file.name, &file.bytes)));
        Ok(Self {
            digest: hasher.hash_one((id, files)),
            sources: sources.clone(),
            id: id.cloned(),
            policies,
            local,
        })
    }

    /// Puts what the files say in place of what they said.
    pub(crate) fn apply(self, world: &mut World) -> Result<(), Diagnostics> {
        let sources = &*self.sources;
        match (&sources.mesh, &self.local, &self.id) {
            (_, Some(file), _) => {
                let mesh = local::load(file, sources.workload.as_ref())?;
                if let (Some(id), Some(local)) = (&self.id, &mesh.local)
                    && local.identity != *id
                {
                    warn!(
                        target: "reload",
                        certificate = %id,
                        workload = %local.identity,
                        "the certificate is not for this workload's identity, so peers will refuse it"
                    );
                }
                world.registry = Arc::new(mesh.registry);
                world.policies = Arc::new(mesh.policies);
            }
            (MeshSource::Standalone { name, namespace }, _, Some(id)) => {
                let workload = standalone(name.as_deref(), namespace.as_deref(), id, sources);
                let mut registry = Registry::default();
                registry.insert_workload(Arc::new(workload));
                world.registry = Arc::new(registry);
            }
            // The files are compiled only once xDS has sent the workload, but a mistake shows now.
            _ => {
                let namespace = sources
                    .workload
                    .as_ref()
                    .map_or("default", |it| &it.namespace);
                let options = sources.policy.options(namespace, "cluster.local");
                let resources = Resources::parse(&self.policies, &options)?;
                Egress::new(
                    sources.egress.clone(),
                    resources.service_entries()?,
                    namespace,
                )?;
            }
        }
        world.documents = self.policies.into_iter().map(Arc::new).collect();
        Ok(())
    }
}

fn standalone(
    name: Option<&str>,
    namespace: Option<&str>,
    id: &SpiffeId,
    sources: &Sources,
) -> Workload {
    let name = name.unwrap_or(id.service_account());
    let label = |keys: [&str; 3]| {
        keys.iter()
            .find_map(|&key| sources.policy.labels.get(key))
            .map(String::as_str)
    };
    // Istio's rule for the canonical service and revision.
    let profile = Profile::new(ProfileFields {
        namespace: namespace.unwrap_or(id.namespace()),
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
    Workload {
        profile,
        ..Workload::new(name, id.clone())
    }
}
