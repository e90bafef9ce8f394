//! PeerAuthentication, for the ones that istiod names in a workload and never sends.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Item, Kind, Object};

/// Each mode is whether it is STRICT. UNSET is the absence of one.
#[derive(Debug, PartialEq)]
pub(crate) struct PeerAuthentication {
    pub(crate) created: Option<String>,
    pub(crate) has_selector: bool,
    pub(crate) is_strict: Option<bool>,
    pub(crate) ports: BTreeMap<u16, bool>,
}

impl Kind for PeerAuthentication {
    const NAME: &str = "peerauthentications.security.istio.io";
    const FALLBACK: Option<&str> =
        Some("one that istiod names and does not send is taken as STRICT");

    fn keep(object: &Object, revision: &str) -> Option<Self> {
        let Object { metadata, spec, .. } = object;
        let labels = spec["selector"]["matchLabels"].as_object();
        let ports = spec["portLevelMtls"].as_object().into_iter().flatten();
        let ports = ports.filter_map(|(port, mtls)| Some((port.parse().ok()?, is_strict(mtls)?)));
        (metadata.is_in(revision, "PeerAuthentication")).then(|| Self {
            created: metadata.creation_timestamp.clone(),
            has_selector: labels.is_some_and(|labels| !labels.is_empty()),
            is_strict: is_strict(&spec["mtls"]),
            ports: ports.collect(),
        })
    }
}

fn is_strict(mtls: &Value) -> Option<bool> {
    let mode = mtls["mode"].as_str().filter(|mode| *mode != "UNSET")?;
    Some(!matches!(mode, "PERMISSIVE" | "DISABLE"))
}

impl Item for PeerAuthentication {
    fn bytes(&self) -> usize {
        self.ports.len() * size_of::<(u16, bool)>()
    }
}
