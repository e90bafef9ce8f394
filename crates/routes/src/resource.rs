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

/// Where a resource is in its file.
#[derive(Debug)]
pub struct Lines {
    /// Its first.
    pub start: u32,
    /// The first of each of its rules.
    pub rules: Vec<u32>,
}

/// What is wrong with a route's own text.
#[derive(Debug)]
pub struct Mistake {
    /// The index of the rule that it is in.
    pub rule: Option<usize>,
    /// What is wrong.
    pub cause: String,
    /// What a waypoint does, if it cannot refuse the route.
    pub(crate) outcome: &'static str,
}

/// The cause, after its rule.
impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule {
            Some(index) => write!(f, "rules[{index}]: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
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
    /// The resources of a user's file, and where they are. Other kinds are skipped.
    pub fn read(file: &File, default_namespace: &str) -> Result<Vec<(Self, Lines)>, Diagnostics> {
        let (text, mut found) = (culvert_policy::source(file)?, Vec::new());
        // The policy parser reads the same files, and reports their syntax.
        let mut nodes = Vec::from_iter(Documents::new(&text).flatten());
        while let Some(node) = nodes.pop() {
            let start = node.position.line;
            let error = |why| Diagnostic::new(Severity::Error, &file.name, why).on_line(start);
            if let culvert_yaml::Value::List(items) = &node.get("items").unwrap_or(&node).value {
                nodes.extend(items.iter().cloned());
            } else if is_known(&node).map_err(error)? {
                let mut resource: Self = to_json(&node).and_then(|it| whole(&it)).map_err(error)?;
                if resource.metadata.namespace.is_empty() {
                    resource.metadata.namespace = default_namespace.to_owned();
                }
                let rules = node.get("spec").and_then(|spec| spec.get("rules"));
                let rules = match rules.map(|it| &it.value) {
                    Some(culvert_yaml::Value::List(all)) => {
                        all.iter().map(|it| it.position.line).collect()
                    }
                    _ => Vec::new(),
                };
                found.push((resource, Lines { start, rules }));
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

/// Fails on what looks like a slip for one of the kinds, since it would be skipped unnoticed.
fn is_known(node: &Node<'_>) -> Result<bool, String> {
    let text = |key| node.get(key).and_then(Node::text).unwrap_or_default();
    let (kind, version) = (text("kind"), text("apiVersion"));
    let group = version.split('/').next().unwrap_or_default();
    if KINDS.contains(&(kind, group)) {
        return Ok(true);
    }
    let has_parents = (node.get("spec")).is_some_and(|spec| spec.get("parentRefs").is_some());
    let alike = KINDS.iter().find(|(it, _)| it.eq_ignore_ascii_case(kind));
    match alike.or((has_parents && kind != "UDPRoute").then_some(&KINDS[0])) {
        Some((known, its_group)) => Err(format!(
            "a waypoint does not read {kind:?} of {version:?}; write {known} of {its_group}/v1, or remove it"
        )),
        None => Ok(false),
    }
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
    Ok(whole::<Option<T>>(value)?.unwrap_or_default())
}

/// Reads `value`. An error names its field.
pub(crate) fn whole<'v, T: Deserialize<'v>>(value: &'v Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}
