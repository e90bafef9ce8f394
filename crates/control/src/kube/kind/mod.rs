//! The collections that are mirrored, and what is kept of their objects.

pub(super) mod access;
pub(super) mod mesh_config;
pub(super) mod peer;
pub(super) mod pod;
pub(super) mod policy;
pub(super) mod service;
pub(super) mod traffic;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tracing::info;

use super::store::Item;

/// Labels, or another map of strings.
pub type Labels = BTreeMap<String, String>;

/// Any object, as far as it is read here.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Object {
    /// Only a custom resource has these two in a list.
    #[serde(default)]
    api_version: String,
    #[serde(default)]
    kind: String,
    pub(super) metadata: Metadata,
    #[serde(default)]
    spec: Value,
    /// A ConfigMap's.
    data: Option<Labels>,
    /// A RoleBinding's.
    #[serde(default)]
    subjects: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) resource_version: String,
    uid: String,
    creation_timestamp: Option<String>,
    labels: Option<Labels>,
    annotations: Option<Labels>,
}

/// What is kept of the objects of one collection.
pub(super) trait Kind: Item + Sized {
    /// The collection's name, as `kubectl` spells it.
    const NAME: &str;
    /// Whether only the objects' metadata is asked for.
    const IS_METADATA_ONLY: bool = false;
    /// What is done without the collection, if callers can be authorized safely without it.
    const FALLBACK: Option<&str> = None;

    /// `None` for an object that does not concern the proxy.
    fn keep(object: &Object, revision: &str) -> Option<Self>;
}

impl Metadata {
    /// Whether istiod of this revision reads the resource.
    fn is_in(&self, revision: &str, kind: &str) -> bool {
        let Some(label) = value_of(&self.labels, "istio.io/rev").filter(|it| *it != revision)
        else {
            return true;
        };
        let resource = format!("{kind}/{}/{}", self.namespace, self.name);
        info!(target: "kube", resource, label, revision, "leaving out a resource that is labelled for another Istio revision");
        false
    }
}

fn value_of<'a>(map: &'a Option<Labels>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str)
}

fn size_of_labels(labels: &Labels) -> usize {
    let sizes = labels.iter().map(|(key, value)| key.len() + value.len());
    sizes.sum()
}

/// Anything but a list has none.
fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
