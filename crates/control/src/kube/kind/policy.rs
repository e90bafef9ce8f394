//! AuthorizationPolicy and RequestAuthentication. The policy crate checks their `spec`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::Target;
use culvert_policy::ztunnel::Action;
use culvert_yaml::File;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Item, Kind, Labels, Object, items, size_of_labels, value_of};

const DRY_RUN: &str = "istio.io/dry-run";

/// The fields and condition keys that istiod puts in its copy of a policy.
const CONNECTION_FIELDS: [&str; 15] = [
    "principals",
    "notPrincipals",
    "namespaces",
    "notNamespaces",
    "serviceAccounts",
    "notServiceAccounts",
    "ipBlocks",
    "notIpBlocks",
    "ports",
    "notPorts",
    "source.ip",
    "source.namespace",
    "source.principal",
    "destination.ip",
    "destination.port",
];

#[derive(Debug, PartialEq)]
pub(crate) struct AuthorizationPolicy {
    pub(crate) policy: Policy,
    /// `None` if it is only reported. Whatever else is not ALLOW can only refuse.
    pub(crate) action: Option<Action>,
    /// Whether istiod's copy lacks some of it.
    pub(crate) has_http_fields: bool,
    /// A digest of what istiod puts in its copy, if it makes one.
    pub(crate) copy_digest: Option<u64>,
}

impl Kind for AuthorizationPolicy {
    const NAME: &str = "authorizationpolicies.security.istio.io";

    fn keep(object: &Object, revision: &str) -> Option<Self> {
        // istiod enforces a policy whose annotation is anything but one of Go's words for true.
        let is_dry_run = matches!(
            value_of(&object.metadata.annotations, DRY_RUN),
            Some("1" | "t" | "T" | "true" | "True" | "TRUE")
        );
        let policy = Policy::new("AuthorizationPolicy", object, revision, is_dry_run)?;
        let may_be_copied = !is_dry_run && policy.targets.is_empty();
        Some(Self {
            policy,
            copy_digest: copy_digest(&object.spec).filter(|_| may_be_copied),
            action: match object.spec["action"].as_str() {
                _ if is_dry_run => None,
                Some("AUDIT") => None,
                None | Some("ALLOW") => Some(Action::Allow),
                Some(_) => Some(Action::Deny),
            },
            has_http_fields: items(&object.spec["rules"]).any(has_http_fields),
        })
    }
}

/// Whether a [`Policy::document`] is a dry run or has the action AUDIT.
pub(crate) fn is_only_reported(document: &File) -> bool {
    serde_json::from_slice(&document.bytes).is_ok_and(|document: Value| {
        document["metadata"]["annotations"][DRY_RUN] == "true"
            || document["spec"]["action"] == "AUDIT"
    })
}

/// istiod leaves out an ALLOW rule that has HTTP fields, and keeps the rest of such a DENY rule.
fn copy_digest(spec: &Value) -> Option<u64> {
    let is_allow = match spec["action"].as_str() {
        None | Some("ALLOW") => true,
        Some("DENY") => false,
        Some(_) => return None,
    };
    let mut hasher = DefaultHasher::new();
    (is_allow, spec["selector"].is_null()).hash(&mut hasher);
    for rule in items(&spec["rules"]).filter(|rule| !(is_allow && has_http_fields(rule))) {
        let copied = fields(rule).filter(|(name, _)| CONNECTION_FIELDS.contains(name));
        Vec::from_iter(copied).hash(&mut hasher);
    }
    Some(hasher.finish())
}

fn has_http_fields(rule: &Value) -> bool {
    fields(rule).any(|(name, _)| !CONNECTION_FIELDS.contains(&name))
}

/// The fields of a rule's sources and operations, and its conditions by their keys.
fn fields(rule: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let sources = items(&rule["from"]).map(|from| &from["source"]);
    let operations = items(&rule["to"]).map(|to| &to["operation"]);
    let fields = sources.chain(operations).filter_map(Value::as_object);
    let conditions = items(&rule["when"]).filter_map(|it| Some((it["key"].as_str()?, it)));
    (fields.flatten().map(|(name, value)| (&**name, value))).chain(conditions)
}

#[derive(Debug, PartialEq)]
pub(crate) struct RequestAuthentication(pub(crate) Policy);

impl Kind for RequestAuthentication {
    const NAME: &str = "requestauthentications.security.istio.io";

    fn keep(object: &Object, revision: &str) -> Option<Self> {
        Policy::new("RequestAuthentication", object, revision, false).map(Self)
    }
}

/// A resource that applies to workloads, or to gateways.
#[derive(Debug, PartialEq)]
pub(crate) struct Policy {
    /// `None` if it has `targetRefs`.
    pub(crate) selector: Option<Labels>,
    pub(crate) targets: Vec<Target>,
    /// Only what bears on a verdict, so that a new status or label compiles nothing again.
    pub(crate) document: Arc<PolicyFile>,
}

impl Policy {
    fn new(kind: &str, object: &Object, revision: &str, is_dry_run: bool) -> Option<Self> {
        let Object { metadata, spec, .. } = object;
        if !metadata.is_in(revision, kind) {
            return None;
        }
        let references =
            items(&spec["targetRefs"]).chain(Some(&spec["targetRef"]).filter(|it| it.is_object()));
        let targets = Vec::from_iter(references.map(|reference| {
            let text = |key| reference[key].as_str().unwrap_or_default().to_owned();
            Target {
                kind: text("kind"),
                namespace: metadata.namespace.clone(),
                name: text("name"),
            }
        }));

        let mut document = json!({
            "apiVersion": "security.istio.io/v1",
            "kind": kind,
            "metadata": {"namespace": metadata.namespace, "name": metadata.name},
            "spec": spec,
        });
        // Age settles ties between JWT rules.
        if let Some(created) = &metadata.creation_timestamp {
            document["metadata"]["creationTimestamp"] = json!(created);
        }
        if is_dry_run {
            document["metadata"]["annotations"] = json!({DRY_RUN: "true"});
        }
        let name = format!("{kind}/{}/{}", metadata.namespace, metadata.name);
        Some(Self {
            // A selector that cannot be read selects every pod, where the parser then refuses it.
            selector: (targets.is_empty())
                .then(|| Labels::deserialize(&spec["selector"]["matchLabels"]).unwrap_or_default()),
            targets,
            document: PolicyFile::new(File::new(name, document.to_string())),
        })
    }

    pub(crate) fn selects(&self, labels: &Labels) -> bool {
        let has = |(key, value)| labels.get(key) == Some(value);
        (self.selector.as_ref()).is_some_and(|selector| selector.iter().all(has))
    }

    /// Whether it selects some pods and not others.
    pub(crate) fn depends_on_labels(&self) -> bool {
        self.selector.as_ref().is_some_and(|it| !it.is_empty())
    }

    fn bytes(&self) -> usize {
        self.selector.as_ref().map_or(0, size_of_labels) + self.document.bytes.len()
    }
}

impl Item for AuthorizationPolicy {
    fn bytes(&self) -> usize {
        self.policy.bytes()
    }
}

impl Item for RequestAuthentication {
    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}
