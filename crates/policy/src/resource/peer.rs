//! PeerAuthentication: reading it, and working out the mode of each of a workload's ports.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::reader::Reader;
use super::{Metadata, Options, Resource, Resources};
use crate::Workload;
use crate::input::quoted;
use crate::input::yaml::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Disable,
    Permissive,
    Strict,
}

/// `UNSET` is the absence of a mode.
#[derive(Debug)]
pub(crate) struct PeerAuthentication {
    pub mode: Option<Mode>,
    pub ports: BTreeMap<u16, Mode>,
}

pub(super) fn read(
    reader: &mut Reader<'_>,
    spec: &Node<'_>,
    metadata: &Metadata,
    options: &Options,
) -> PeerAuthentication {
    reader.fields(spec, "`spec`", &["selector", "mtls", "portLevelMtls"]);
    if let Some(selector) = spec.get("selector")
        && metadata.has_labels()
        && metadata.namespace == options.root_namespace
    {
        let message = "in the root namespace, a PeerAuthentication with a selector is ignored";
        reader.warn(selector, message, "move it to the workloads' namespace");
    }
    PeerAuthentication {
        mode: spec.get("mtls").and_then(|node| mode(reader, node)),
        ports: spec
            .get("portLevelMtls")
            .map(|node| ports(reader, node, metadata))
            .unwrap_or_default(),
    }
}

fn ports(reader: &mut Reader<'_>, node: &Node<'_>, metadata: &Metadata) -> BTreeMap<u16, Mode> {
    let entries = reader.entries(node, "`portLevelMtls`");
    if entries.is_empty() {
        reader.error(
            node,
            "`portLevelMtls` needs at least one port",
            "add a port or remove it",
        );
    } else if !metadata.has_labels() {
        reader.error(
            node,
            "`portLevelMtls` needs a selector with labels",
            "add `selector.matchLabels`",
        );
    }
    let mut ports = BTreeMap::new();
    for (name, key, value) in entries {
        let mode = if value.is_null() {
            None
        } else {
            mode(reader, value)
        };
        match name.parse() {
            Ok(port @ 1..) => ports.extend(mode.map(|mode| (port, mode))),
            _ => reader.error(
                key,
                format!("{} is not a port", quoted(name)),
                "use a number from 1 to 65535",
            ),
        }
    }
    ports
}

fn mode(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<Mode> {
    const MODES: [(&str, Option<Mode>); 4] = [
        ("STRICT", Some(Mode::Strict)),
        ("PERMISSIVE", Some(Mode::Permissive)),
        ("DISABLE", Some(Mode::Disable)),
        ("UNSET", None),
    ];
    reader.fields(node, "an mTLS setting", &["mode"]);
    reader.choice(node, "mode", &MODES).flatten()
}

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
            } = metadata;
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

    pub(crate) fn is_strict(&self) -> bool {
        self.workload.is_some()
            && self
                .workload
                .iter()
                .chain(self.ports.values())
                .all(|(mode, _)| *mode == Mode::Strict)
    }
}
