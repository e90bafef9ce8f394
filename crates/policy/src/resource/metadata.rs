//! What all kinds share: a name, an age and the workloads they select.

use std::sync::Arc;

use culvert_yaml::{Node, Reader, Value, quoted};
use jiff::Timestamp;

use super::Options;
use crate::{Target, Workload};

/// The warning for a resource with `targetRefs`, which means nothing to a proxy that enforces it.
pub const HAS_TARGETS: &str =
    "this resource is for a gateway or waypoint, and no other proxy enforces it from a file";

const DRY_RUN: &str = "istio.io/dry-run";
const FIELDS: [&str; 16] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "creationTimestamp",
    "clusterName",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];
const TARGETS: [(&str, &str); 4] = [
    ("Service", ""),
    ("ServiceEntry", "networking.istio.io"),
    ("Gateway", "gateway.networking.k8s.io"),
    ("GatewayClass", "gateway.networking.k8s.io"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Enforce,
    Validate,
}

/// A resource's name, and where it is defined.
#[derive(Debug)]
pub struct Metadata {
    /// Its namespace, or the default one.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// The name of its file.
    pub file: Arc<str>,
    /// The line on which it starts.
    pub line: u32,
    pub(crate) created: Option<Timestamp>,
    /// `None` without the annotation.
    pub(crate) dry_run: Option<bool>,
    /// The labels that a workload needs. `None` for a resource meant for a gateway or waypoint.
    pub(crate) selector: Option<Vec<(String, String)>>,
    /// The gateways and entries that it is meant for.
    pub(crate) targets: Vec<Target>,
}

impl Metadata {
    pub(crate) fn selects(&self, workload: &Workload, options: &Options) -> bool {
        let has = |(key, value): &(String, String)| workload.labels.get(key) == Some(value);
        if self.targets.iter().any(|it| workload.targets.contains(it)) {
            return true;
        }
        !workload.is_waypoint
            && (self.namespace == workload.namespace || self.namespace == options.root_namespace)
            && self
                .selector
                .as_ref()
                .is_some_and(|labels| labels.iter().all(has))
    }

    pub(crate) fn has_labels(&self) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|labels| !labels.is_empty())
    }

    /// Sorts the oldest first, as Istio does.
    pub(crate) fn age(&self) -> (Option<Timestamp>, &str) {
        (self.created, &self.name)
    }
}

pub(super) fn read(
    reader: &mut Reader<'_>,
    resource: &Node<'_>,
    spec: &Node<'_>,
    options: &Options,
    purpose: Purpose,
) -> Metadata {
    let mut metadata = Metadata {
        namespace: String::new(),
        name: String::new(),
        file: reader.file.clone(),
        line: resource.position.line,
        created: None,
        dry_run: None,
        selector: selector(reader, spec),
        targets: Vec::new(),
    };
    let Some(node) = resource.get("metadata") else {
        reader.error(
            resource,
            "`metadata` is missing",
            "add it, with a `name` and a `namespace`",
        );
        return metadata;
    };
    let is_sound = reader.fields(node, "`metadata`", &FIELDS);
    if is_sound || node.get("name").is_some() {
        metadata.name = name(reader, node, "name", "-.")
            .unwrap_or_default()
            .to_owned();
    }
    let has_namespace = node.get("namespace").is_some_and(|n| n.text() != Some(""));
    metadata.namespace = match &options.default_namespace {
        _ if has_namespace => name(reader, node, "namespace", "-").unwrap_or_default(),
        Some(namespace) => namespace,
        None => {
            let message = "this resource has no namespace";
            let help = "add `metadata.namespace`, or give a default one with --namespace";
            match purpose {
                Purpose::Enforce if is_sound => reader.error(node, message, help),
                Purpose::Validate if is_sound => reader.warn(node, message, help),
                _ => {}
            }
            "default"
        }
    }
    .to_owned();
    metadata.targets = targets(spec, &metadata.namespace);
    metadata.created = node
        .get("creationTimestamp")
        .and_then(|stamp| timestamp(reader, stamp));
    metadata.dry_run = node.get("annotations").and_then(|all| dry_run(reader, all));
    metadata
}

fn name<'n>(
    reader: &mut Reader<'_>,
    metadata: &'n Node<'_>,
    key: &str,
    marks: &str,
) -> Option<&'n str> {
    let name = reader.required(metadata, key)?;
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || marks.contains(c);
    if name.len() > 253 || !name.chars().all(fits) {
        let message = format!("{} is not a Kubernetes {key}", quoted(name));
        let help = format!("use at most 253 lower-case letters, digits and `{marks}`");
        reader.error(metadata.get(key)?, message, help);
    }
    Some(name)
}

fn timestamp(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<Timestamp> {
    let text = reader.string(node, "creationTimestamp")?;
    let parsed = text.parse().ok();
    if parsed.is_none() {
        let message = format!("{} is not a time", quoted(text));
        reader.error(node, message, "write it like 2024-05-01T12:00:00Z");
    }
    parsed
}

fn dry_run(reader: &mut Reader<'_>, annotations: &Node<'_>) -> Option<bool> {
    for (name, key, _) in reader.entries(annotations, "`annotations`") {
        if name != DRY_RUN && name.len() < 32 && strsim::damerau_levenshtein(name, DRY_RUN) <= 2 {
            let message = format!("{} has no effect, so the policy is enforced", quoted(name));
            reader.warn(key, message, format!("did you mean `{DRY_RUN}`?"));
        }
    }
    let (_, node) = annotations.entry(DRY_RUN)?;
    match reader.string(node, DRY_RUN)? {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        other => {
            let message = format!("`{DRY_RUN}` must be a boolean, but is {}", quoted(other));
            reader.error(node, message, "write \"true\" or \"false\"");
            None
        }
    }
}

/// Refuses the annotation on a resource that would be enforced in spite of it.
pub(super) fn forbid_dry_run(reader: &mut Reader<'_>, at: &Node<'_>, metadata: &Metadata) {
    if metadata.dry_run.is_some() {
        let message = "only an ALLOW or DENY AuthorizationPolicy can be a dry run";
        reader.error(at, message, format!("remove the `{DRY_RUN}` annotation"));
    }
}

fn selector(reader: &mut Reader<'_>, spec: &Node<'_>) -> Option<Vec<(String, String)>> {
    let labels = spec.get("selector").map(|node| labels(reader, node));
    let (one, many) = (spec.get("targetRef"), reader.list(spec, "targetRefs"));
    for node in one.into_iter().chain(many) {
        target(reader, node);
    }
    let Some(first) = one.or(many.first()) else {
        return Some(labels.unwrap_or_default());
    };
    if labels.is_some() || (one.is_some() && !many.is_empty()) {
        let message = "only one of `selector`, `targetRef` and `targetRefs` may be set";
        reader.error(first, message, "keep `selector` to apply it to workloads");
    } else {
        reader.warn(
            first,
            HAS_TARGETS,
            "for any other workload, write `selector` in its place",
        );
    }
    None
}

/// What [`selector`] has checked.
fn targets(spec: &Node<'_>, namespace: &str) -> Vec<Target> {
    let many = match spec.get("targetRefs").map(|node| &node.value) {
        Some(Value::List(items)) => &items[..],
        _ => &[],
    };
    let target = |node: &Node<'_>| {
        Some(Target {
            kind: node.get("kind")?.text()?.to_owned(),
            namespace: namespace.to_owned(),
            name: node.get("name")?.text()?.to_owned(),
        })
    };
    spec.get("targetRef")
        .into_iter()
        .chain(many)
        .filter_map(target)
        .collect()
}

fn labels(reader: &mut Reader<'_>, selector: &Node<'_>) -> Vec<(String, String)> {
    reader.fields(selector, "`selector`", &["matchLabels"]);
    let Some(node) = selector.get("matchLabels") else {
        return Vec::new();
    };
    let mut labels = Vec::new();
    for (name, key, value) in reader.entries(node, "`matchLabels`") {
        let text = reader.string(value, name).unwrap_or_default();
        if name.is_empty() {
            reader.error(key, "a label needs a name", "fill it in or remove it");
        } else if name.contains('*') || text.contains('*') {
            let at = if name.contains('*') { key } else { value };
            reader.error(
                at,
                "a selector takes no wildcards",
                "write the label in full",
            );
        } else if text.len() > 63 {
            reader.error(
                value,
                "a label's value has at most 63 characters",
                "shorten it",
            );
        } else if !is_label_value(text) {
            let message = format!("no pod can have the label value {}", quoted(text));
            let help = "use letters and digits, with `-`, `_` or `.` only between them";
            reader.warn(value, message, help);
        }
        labels.push((name.to_owned(), text.to_owned()));
    }
    labels
}

fn is_label_value(text: &str) -> bool {
    const MARKS: [char; 3] = ['-', '_', '.'];
    let fits = |c: char| c.is_ascii_alphanumeric() || MARKS.contains(&c);
    text.chars().all(fits) && text.trim_matches(MARKS) == text
}

fn target(reader: &mut Reader<'_>, node: &Node<'_>) {
    if !reader.fields(node, "a target", &["group", "kind", "name", "namespace"]) {
        return;
    }
    reader.required(node, "name");
    let group = reader
        .optional(node, "group")
        .filter(|group| *group != "core")
        .unwrap_or_default();
    if reader.required(node, "kind").is_some()
        && let Some(wanted) = reader.choice(node, "kind", &TARGETS)
        && wanted != group
    {
        reader.error(
            node,
            "this target has the wrong `group`",
            format!("write `group: \"{wanted}\"`"),
        );
    }
    if reader
        .optional(node, "namespace")
        .is_some_and(|namespace| !namespace.is_empty())
    {
        reader.error(
            node,
            "a target cannot be in another namespace",
            "remove its `namespace`",
        );
    }
}
