//! A Kubernetes object whose `spec` has yet to be read.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use culvert_yaml::{Diagnostic, Diagnostics, Documents, File, Node, Severity};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

/// The kinds that are read, each with its group.
const KINDS: [(&str, &str); 11] = [
    ("HTTPRoute", GATEWAY_API),
    ("GRPCRoute", GATEWAY_API),
    ("TCPRoute", GATEWAY_API),
    ("TLSRoute", GATEWAY_API),
    ("BackendTLSPolicy", GATEWAY_API),
    ("DestinationRule", "networking.istio.io"),
    ("VirtualService", "networking.istio.io"),
    ("EnvoyFilter", "networking.istio.io"),
    ("WasmPlugin", "extensions.istio.io"),
    ("TrafficExtension", "extensions.istio.io"),
    ("Telemetry", "telemetry.istio.io"),
];
const GATEWAY_API: &str = "gateway.networking.k8s.io";

/// One object that may bear on a waypoint's traffic.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    /// Its group and version.
    pub api_version: String,
    /// Such as `HTTPRoute`.
    pub kind: String,
    /// Its names.
    pub metadata: Metadata,
    /// What it says.
    #[serde(default)]
    pub spec: Value,
}

/// What is kept of an object's `metadata`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    /// Its name.
    pub name: String,
    /// Its namespace.
    #[serde(default)]
    pub namespace: String,
    /// Empty for one from a file.
    #[serde(default)]
    pub uid: String,
    /// The older of two resources wins a tie.
    pub creation_timestamp: Option<Timestamp>,
    /// Its annotations.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// Something in a resource that is not done as it is written.
#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    /// The resource.
    pub resource: Arc<Resource>,
    /// What is wrong, and what happens to the traffic.
    pub message: String,
}

impl Resource {
    /// The resources of a user's file, each with its line. Other kinds are skipped.
    pub fn read(file: &File, default_namespace: &str) -> Result<Vec<(Self, u32)>, Diagnostics> {
        let (text, mut found) = (culvert_policy::source(file)?, Vec::new());
        // The policy parser reads the same files, and reports their syntax.
        let mut nodes = Vec::from_iter(Documents::new(&text).flatten());
        while let Some(node) = nodes.pop() {
            if let culvert_yaml::Value::List(items) = &node.get("items").unwrap_or(&node).value {
                nodes.extend(items.iter().cloned());
            } else if is_known(&node) {
                let line = node.position.line;
                let mut resource = to_json(&node)
                    .and_then(|json| Self::deserialize(json).map_err(|error| error.to_string()))
                    .map_err(|why| {
                        Diagnostic::new(Severity::Error, &file.name, why).on_line(line)
                    })?;
                if resource.metadata.namespace.is_empty() {
                    resource.metadata.namespace = default_namespace.to_owned();
                }
                found.push((resource, line));
            }
        }
        Ok(found)
    }

    /// Sorts the oldest first.
    pub(crate) fn age(&self) -> (Option<Timestamp>, &str, &str) {
        let metadata = &self.metadata;
        (
            metadata.creation_timestamp,
            &metadata.namespace,
            &metadata.name,
        )
    }

    pub(crate) fn problem(self: &Arc<Self>, message: impl Into<String>) -> Problem {
        Problem {
            resource: self.clone(),
            message: message.into(),
        }
    }
}

/// `KIND NAMESPACE/NAME`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Metadata {
            namespace, name, ..
        } = &self.metadata;
        write!(f, "{} {namespace}/{name}", self.kind)
    }
}

fn is_known(node: &Node<'_>) -> bool {
    let text = |key| node.get(key).and_then(Node::text).unwrap_or_default();
    let group = text("apiVersion").split('/').next().unwrap_or_default();
    KINDS.contains(&(text("kind"), group))
}

fn to_json(node: &Node<'_>) -> Result<Value, String> {
    use culvert_yaml::Value as Yaml;
    Ok(match &node.value {
        Yaml::Null => Value::Null,
        Yaml::Scalar { text, plain } => match text.parse() {
            Ok(literal @ (Value::Number(_) | Value::Bool(_))) if *plain => literal,
            _ => Value::String(text.to_string()),
        },
        Yaml::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        Yaml::Map(entries) => {
            let mut object = serde_json::Map::new();
            for (key, value) in entries.iter() {
                let key = key.text().ok_or("a key must be a string")?;
                if object.insert(key.to_owned(), to_json(value)?).is_some() {
                    return Err(format!("{key:?} is given twice"));
                }
            }
            Value::Object(object)
        }
    })
}

/// Anything but a list has none.
pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Reads one part of a `spec`. An absent one is the default.
pub(crate) fn part<'v, T: Deserialize<'v> + Default>(value: &'v Value) -> Result<T, String> {
    let read = Option::<T>::deserialize(value).map_err(|error| error.to_string())?;
    Ok(read.unwrap_or_default())
}
