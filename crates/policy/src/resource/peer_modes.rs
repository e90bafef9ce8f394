//! The mTLS mode of each of a workload's ports.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Metadata, Mode, PeerAuthentication, Resource, Resources, Workload};

/// The modes in force for one workload, each with a description of the resource that set it.
#[derive(Debug, Default)]
pub(crate) struct PeerModes {
    workload: Option<(Mode, Arc<str>)>,
    ports: BTreeMap<u16, (Mode, Arc<str>)>,
}

impl PeerModes {
    pub(crate) fn resolve(resources: &Resources, workload: &Workload) -> Self {
        let options = &resources.options;
        let oldest = |in_root: bool, has_labels: bool| {
            let at_level = |resource: &&Resource<PeerAuthentication>| {
                let metadata = &resource.metadata;
                (metadata.namespace == options.root_namespace) == in_root
                    && metadata.has_labels() == has_labels
                    && metadata.selects(workload, options)
            };
            resources
                .peer
                .iter()
                .filter(at_level)
                .min_by_key(|resource| resource.metadata.age())
        };
        let mut modes = Self::default();
        let levels = [
            oldest(true, false),
            oldest(false, false),
            oldest(false, true),
        ];
        for Resource { metadata, spec } in levels.into_iter().flatten() {
            let Metadata {
                namespace,
                name,
                file,
                line,
                ..
            } = &**metadata;
            let source: Arc<str> = format!("{namespace}/{name} ({file}:{line})").into();
            if let Some(mode) = spec.mode {
                modes.workload = Some((mode, source.clone()));
            }
            modes.ports.extend(
                spec.ports
                    .iter()
                    .map(|(&port, &mode)| (port, (mode, source.clone()))),
            );
        }
        modes
    }

    /// `None` where nothing overrides the default, which is PERMISSIVE.
    pub(crate) fn on(&self, port: u16) -> Option<(Mode, &str)> {
        let (mode, source) = self.ports.get(&port).or(self.workload.as_ref())?;
        Some((*mode, source))
    }

    /// Each mode with its port, which the workload's own lacks, and its source.
    pub(crate) fn all(&self) -> impl Iterator<Item = (Option<u16>, Mode, &str)> {
        let ports = self.ports.iter().map(|(&port, it)| (Some(port), it));
        let all = self.workload.iter().map(|it| (None, it)).chain(ports);
        all.map(|(port, (mode, source))| (port, *mode, &**source))
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.workload.is_some()
            && self
                .workload
                .iter()
                .chain(self.ports.values())
                .all(|(mode, _)| *mode == Mode::Strict)
    }
}
