//! Reads a PeerAuthentication.

use std::collections::BTreeMap;

use culvert_yaml::{Node, Reader, quoted};

use super::{Metadata, Options};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Disable,
    Permissive,
    Strict,
}

/// `UNSET` is the absence of a mode.
#[derive(Clone, Debug)]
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
