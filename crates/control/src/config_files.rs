//! Following the policy files and the local YAML.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_mesh::service_entry::PolicyFile;
use culvert_mesh::{MetadataFields, Registry, Workload, WorkloadMetadata};
use culvert_policy::NO_POLICIES_HELP;
use culvert_yaml::{Diagnostics, File};
use tracing::{info, warn};

use crate::state::ConfigState;
use crate::watch::Watch;
use crate::{LocalYaml, MeshSource, Sources, check_policy_files, local};

/// The polls, 5 s in all, for which an edit that drops a file waits for more files to arrive.
/// `rm policies/*; cp new/* policies/` passes through states that lack some of the rules.
const REFILL_POLLS: u32 = 10;

pub(crate) struct ConfigFiles {
    sources: Arc<Sources>,
    watch: Watch,
    hasher: RandomState,
    /// Stands for the files in force.
    digests: Digests,
    /// An edit that drops a file, and the polls that it has yet to wait.
    deferred: Option<(FileUpdate, u32)>,
    /// Whether the operator has said that the files are complete.
    is_forced: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Digests {
    mesh: u64,
    policies: u64,
}

/// The files as they were read, not yet parsed.
pub(crate) struct FileUpdate {
    sources: Arc<Sources>,
    /// The identity of the certificate folder, if there is one.
    id: Option<SpiffeId>,
    /// One that is the same as the file in force is that file, and so is not parsed again.
    policies: Vec<Arc<PolicyFile>>,
    local: Option<File>,
    changes_mesh: bool,
    pub(crate) digests: Digests,
}

impl ConfigFiles {
    /// Reads the files into `state`.
    pub(crate) fn load(
        sources: Arc<Sources>,
        id: Option<&SpiffeId>,
        state: &mut ConfigState,
    ) -> Result<Self, Diagnostics> {
        let yaml = match &sources.mesh {
            MeshSource::Local(LocalYaml::File(path)) => Some(path),
            _ => None,
        };
        let watch = Watch::new(sources.policy.path.iter().chain(yaml).cloned());
        let hasher = RandomState::new();
        let update = FileUpdate::read(&sources, id, &hasher, &[])?;
        let digests = update.digests;
        update.apply(state)?;
        Ok(Self {
            sources,
            watch,
            hasher,
            digests,
            deferred: None,
            is_forced: false,
        })
    }

    /// Reads again at the next poll, because the workload's identity has changed.
    pub(crate) fn invalidate(&mut self) {
        self.watch.forget();
    }

    /// Has the next poll take the files as they are, with no wait for their writer.
    pub(crate) fn force(&mut self) {
        self.watch.force();
        self.is_forced = true;
    }

    /// `None` if there was nothing to read, and `Ok(None)` if the files are those in force.
    pub(crate) fn poll(
        &mut self,
        id: Option<&SpiffeId>,
        state: &ConfigState,
    ) -> Option<Result<Option<FileUpdate>, String>> {
        let is_forced = std::mem::take(&mut self.is_forced);
        let read = || FileUpdate::read(&self.sources, id, &self.hasher, &state.documents);
        let Some(read) = self.watch.poll(read) else {
            return self.take_deferred().map(|update| Ok(Some(update)));
        };
        let earlier = self.deferred.take();
        let mut update = match read {
            Ok(update) if update.digests == self.digests => return Some(Ok(None)),
            Ok(update) => update,
            Err(problems) => return Some(Err(summary(&problems))),
        };
        update.changes_mesh = update.digests.mesh != self.digests.mesh;

        let names = HashSet::<&str>::from_iter(update.names());
        let dropped = (state.documents.iter()).find(|file| !names.contains(&*file.name));
        let Some(dropped) = dropped.filter(|_| !is_forced && !self.is_config_map()) else {
            return Some(Ok(Some(update)));
        };
        // Only a file that comes or goes restarts the wait, so that steady edits cannot prolong it.
        let polls = match earlier {
            Some((earlier, polls)) if earlier.names().eq(update.names()) => polls,
            _ => {
                info!(target: "reload", file = dropped.name, "a policy file is gone; waiting 5 s in case the folder is being refilled");
                REFILL_POLLS + 1
            }
        };
        self.deferred = Some((update, polls));
        self.take_deferred().map(|update| Ok(Some(update)))
    }

    /// Counts a poll, and gives the deferred edit if it has waited enough and is still on disk.
    fn take_deferred(&mut self) -> Option<FileUpdate> {
        let (_, polls) = self.deferred.as_mut()?;
        *polls = polls.saturating_sub(1);
        let is_due = *polls == 0 && self.watch.is_settled();
        self.deferred.take_if(|_| is_due).map(|(update, _)| update)
    }

    /// The kubelet swaps all of a ConfigMap's files at once.
    fn is_config_map(&self) -> bool {
        (self.sources.policy.path.as_ref()).is_some_and(|path| path.join("..data").is_symlink())
    }

    /// Notes that an edit is now in force.
    pub(crate) fn accept(&mut self, digests: Digests) {
        self.digests = digests;
    }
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

impl FileUpdate {
    fn read(
        sources: &Arc<Sources>,
        id: Option<&SpiffeId>,
        hasher: &RandomState,
        in_force: &[Arc<PolicyFile>],
    ) -> Result<Self, Diagnostics> {
        let local = match &sources.mesh {
            MeshSource::Standalone { .. } | MeshSource::Xds(_) => None,
            MeshSource::Local(LocalYaml::File(path)) => Some(File::read(path)?),
            MeshSource::Local(LocalYaml::Inline(text)) => {
                Some(File::new("LOCAL_XDS", text.as_str()))
            }
        };
        let read = |path| culvert_yaml::read_path(path, NO_POLICIES_HELP);
        let policies = sources.policy.path.as_deref().map(read);
        let policies = policies.transpose()?.unwrap_or_default();
        let in_force = HashMap::<_, _>::from_iter(in_force.iter().map(|it| (&*it.name, it)));
        let share = |file: File| match in_force.get(&*file.name) {
            Some(&held) if ***held == file => held.clone(),
            _ => PolicyFile::new(file),
        };
        let contents = Vec::from_iter(policies.iter().map(|file| (&file.name, &file.bytes)));
        Ok(Self {
            digests: Digests {
                mesh: hasher.hash_one((id, local.as_ref().map(|file| &file.bytes))),
                policies: hasher.hash_one(contents),
            },
            sources: sources.clone(),
            id: id.cloned(),
            policies: policies.into_iter().map(share).collect(),
            local,
            changes_mesh: true,
        })
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.policies.iter().map(|file| &*file.name)
    }

    /// Puts what the files say in place of what they said.
    pub(crate) fn apply(self, state: &mut ConfigState) -> Result<(), Diagnostics> {
        if self.changes_mesh {
            self.apply_mesh(state)?;
        }
        // Under xDS the files are compiled only once it has sent the workload, but a mistake shows now.
        let (namespace, trust_domain) = self.namespace_and_trust_domain(&state.registry);
        let sources = &*self.sources;
        let mut options = sources.policy.options(namespace, trust_domain);
        if let Some(cluster) = &state.cluster {
            cluster.configure(&mut options);
        }
        let egress = sources.reads_entries().then_some(&sources.egress);
        check_policy_files(&self.policies, &options, &sources.policy, egress)?;
        if let Some(waypoint) = &sources.waypoint {
            state
                .waypoint
                .read(&self.policies, &options, &waypoint.namespace)?;
        }
        state.update_routes(sources);
        state.documents = self.policies;
        Ok(())
    }

    /// The workload's namespace and trust domain, as far as they are known.
    fn namespace_and_trust_domain<'a>(&'a self, registry: &'a Registry) -> (&'a str, &'a str) {
        let info = self.sources.workload.as_ref();
        let listed = info.and_then(|info| {
            let named = registry.workloads_named(&info.name).iter();
            (named.map(|it| &it.identity)).find(|id| id.namespace() == info.namespace)
        });
        let id = listed.or(self.id.as_ref());
        let stated = match &self.sources.mesh {
            MeshSource::Standalone { namespace, .. } => namespace.as_deref(),
            _ => info.map(|info| &*info.namespace),
        };
        (
            stated.or(id.map(SpiffeId::namespace)).unwrap_or("default"),
            id.map_or("cluster.local", SpiffeId::trust_domain),
        )
    }

    fn apply_mesh(&self, state: &mut ConfigState) -> Result<(), Diagnostics> {
        let sources = &*self.sources;
        match (&sources.mesh, &self.local, &self.id) {
            (_, Some(file), _) => {
                let mesh = local::load(file, sources.workload.as_ref());
                let is_empty = |mesh: &local::Mesh| mesh.registry.workloads().next().is_none();
                if mesh.as_ref().ok().is_none_or(is_empty) && file.is_blank() {
                    let advice = "restore it, or write `workloads: []` if the mesh has none";
                    return Err(file.error(format!("the file is blank; {advice}")));
                }
                let mesh = mesh?;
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
                state.registry = Arc::new(mesh.registry);
                state.policies = Arc::new(mesh.policies);
            }
            (MeshSource::Standalone { name, namespace }, _, Some(id)) => {
                let workload = standalone(name.as_deref(), namespace.as_deref(), id, sources);
                let mut registry = Registry::default();
                registry.insert_workload(Arc::new(workload));
                state.registry = Arc::new(registry);
            }
            _ => {}
        }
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
    let metadata = WorkloadMetadata::new(MetadataFields {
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
        ..MetadataFields::default()
    });
    Workload {
        metadata,
        ..Workload::new(name, id.clone())
    }
}
