//! Sorts the documents of one file by kind, and hands each to its reader.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use culvert_yaml::{
    Diagnostic, Diagnostics, Documents, File, Node, Position, Reader, Severity, Value, advice,
    quoted,
};
use serde::de::IgnoredAny;

use super::metadata::Purpose;
use super::rule::Policy;
use super::{
    Metadata, Options, OtherKind, PeerAuthentication, authorization, lints, metadata, peer,
    request_authentication,
};
use crate::Workload;
use crate::jwt::JwtRule;

const GROUP: &str = "security.istio.io";
const VERSIONS: [&str; 2] = ["v1", "v1beta1"];
const KINDS: [(&str, Kind); 3] = [
    ("AuthorizationPolicy", Kind::Authorization),
    ("PeerAuthentication", Kind::Peer),
    ("RequestAuthentication", Kind::Request),
];
const FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Authorization,
    Peer,
    Request,
}

/// All that one file says.
pub(super) struct Parsed<T> {
    pub definitions: Vec<Definition>,
    pub others: Vec<T>,
    pub other_errors: Diagnostics,
    pub diagnostics: Diagnostics,
    pub content: Content,
    /// Whether some resource is in the default namespace because it names none.
    pub lacks_a_namespace: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Content {
    /// Nothing but comments, empty documents and empty lists, as a failed command leaves.
    Blank,
    /// Something, but not for the proxy.
    Other,
    /// A security resource, one of the other kind, or the statement that there are no policies.
    Meant,
}

/// One security resource.
pub(super) struct Definition {
    pub metadata: Arc<Metadata>,
    pub spec: Spec,
    /// Where its name is written.
    pub name: Option<Position>,
    /// Equal for resources that say the same.
    pub digest: u64,
    /// A warning that holds unless mTLS is STRICT.
    pub plaintext_warning: Option<Box<Diagnostic>>,
    /// Whether its rules were checked and then dropped, as they are for another workload.
    is_stripped: bool,
}

pub(super) enum Spec {
    Authorization(Arc<Policy>),
    Peer(PeerAuthentication),
    Request(Vec<Arc<JwtRule>>),
}

impl Spec {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Authorization(_) => Kind::Authorization,
            Self::Peer(_) => Kind::Peer,
            Self::Request(_) => Kind::Request,
        }
    }
}

impl<T> Parsed<T> {
    /// Whether no rule that `workload` needs was dropped.
    pub(super) fn has_rules_for(&self, workload: &Workload, options: &Options) -> bool {
        let mut stripped = self.definitions.iter().filter(|it| it.is_stripped);
        !stripped.any(|it| is_needed(&it.metadata, workload, options))
    }
}

/// A gateway or a waypoint also compiles what targets each of its services.
fn is_needed(metadata: &Metadata, workload: &Workload, options: &Options) -> bool {
    metadata.selects(workload, options)
        || !(metadata.targets.is_empty() || workload.targets.is_empty())
}

/// Reads all that can be read. Given a `workload`, it keeps only the rules that this one needs.
pub(super) fn parse<T: OtherKind>(
    file: &File,
    options: &Options,
    purpose: Purpose,
    workload: Option<&Workload>,
) -> Parsed<T> {
    let mut loader = Loader {
        parsed: Parsed {
            definitions: Vec::new(),
            others: Vec::new(),
            other_errors: Diagnostics::default(),
            diagnostics: Diagnostics::default(),
            content: Content::Blank,
            lacks_a_namespace: false,
        },
        options,
        purpose,
        workload,
    };
    let mut diagnostics = Diagnostics::default();
    match source(file) {
        Ok(text) => loader.file(&mut Reader {
            file: file.name.as_str().into(),
            text: &text,
            diagnostics: &mut diagnostics,
        }),
        Err(error) => diagnostics = error,
    }
    if diagnostics.errors() > 0 {
        loader.found(Content::Other);
    }
    loader.parsed.definitions.shrink_to_fit();
    loader.parsed.others.shrink_to_fit();
    diagnostics.shrink_to_fit();
    Parsed {
        diagnostics,
        ..loader.parsed
    }
}

/// The YAML of a file of resources, which positions refer to.
pub fn source(file: &File) -> Result<Cow<'_, str>, Diagnostics> {
    let text = file.text()?;
    Ok(json_stream_as_array(&text).map_or(text, Cow::Owned))
}

/// Whether a comment starts with `no policies`.
fn states_no_policies(text: &str) -> bool {
    const WORDS: &str = "no policies";
    let comments = text.lines().filter_map(|it| it.trim().strip_prefix('#'));
    let mut starts = comments.filter_map(|it| it.trim_start().get(..WORDS.len()));
    starts.any(|start| start.eq_ignore_ascii_case(WORDS))
}

/// Such a file lies beside the resources that it lists, and needs no `apiVersion` or `kind`.
fn is_kustomization(name: &str) -> bool {
    Path::new(name).file_stem() == Some("kustomization".as_ref())
}

/// `jq` prints objects one after another, which `kubectl` reads but which is not YAML.
/// As an array they keep their line numbers.
fn json_stream_as_array(text: &str) -> Option<String> {
    text.trim_start().starts_with('{').then_some(())?;
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut objects, mut start) = (Vec::new(), 0);
    while let Some(object) = stream.next() {
        object.ok()?;
        objects.push(&text[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    (objects.len() > 1).then(|| format!("[{}]", objects.join(",")))
}

struct Loader<'a, T> {
    parsed: Parsed<T>,
    options: &'a Options,
    purpose: Purpose,
    workload: Option<&'a Workload>,
}

impl<T: OtherKind> Loader<'_, T> {
    fn file(&mut self, reader: &mut Reader<'_>) {
        for document in Documents::new(reader.text) {
            match document {
                Ok(node) => self.document(reader, &node),
                Err(error) => reader
                    .diagnostics
                    .push(error.diagnostic(&reader.file, reader.text)),
            }
        }
        if self.parsed.content == Content::Blank && states_no_policies(reader.text) {
            self.found(Content::Meant);
        }
    }

    fn found(&mut self, content: Content) {
        self.parsed.content = self.parsed.content.max(content);
    }

    fn document(&mut self, reader: &mut Reader<'_>, node: &Node<'_>) {
        match &node.value {
            Value::Null => {}
            Value::List(items) => items.iter().for_each(|item| self.document(reader, item)),
            Value::Map(entries) if entries.is_empty() => {}
            Value::Map(_)
                if FIELDS
                    .iter()
                    .chain(&["items", "rules"])
                    .any(|f| node.entry(f).is_some()) =>
            {
                self.object(reader, node);
            }
            Value::Map(_) if is_kustomization(&reader.file) => self.found(Content::Other),
            // It may be a server's error message, saved where policies should have been.
            Value::Map(_) | Value::Scalar { .. } => reader.error(
                node,
                "this is not a Kubernetes resource",
                "a resource has `apiVersion` and `kind`; keep other files out of the policies' folder",
            ),
        }
    }

    fn object(&mut self, reader: &mut Reader<'_>, node: &Node<'_>) {
        let (Some(version), Some(kind)) = (node.get("apiVersion"), node.get("kind")) else {
            if reader.fields(node, "a resource", &FIELDS) {
                let help = "add them, or remove a `---` that cuts a resource in two";
                reader.error(node, "a resource needs `apiVersion` and `kind`", help);
            }
            return;
        };
        let kind_name = kind.text().unwrap_or_default();
        if kind_name == "List" || (kind_name.ends_with("List") && node.entry("items").is_some()) {
            reader.fields(node, "a list", &["apiVersion", "kind", "metadata", "items"]);
            for item in reader.list(node, "items") {
                self.document(reader, item);
            }
        } else if let Some(kind) = classify(reader, node, version, kind) {
            reader.fields(node, kind_name, &FIELDS);
            self.resource(reader, node, kind);
        } else if T::is_meant(version.text().unwrap_or_default(), kind_name)
            && KINDS.iter().all(|(name, _)| *name != kind_name)
        {
            reader.entries(node, "a resource");
            self.other_kind(reader, node);
        } else if kind_name == "Status" && version.text() == Some("v1") {
            let message = "this is the Kubernetes API's report of a failure, and not a resource";
            reader.error(kind, message, "export the resources again");
        } else {
            self.found(Content::Other);
            // Without a `---`, a policy would hide as repeated keys of the resource before it.
            reader.entries(node, "a resource");
        }
    }

    /// Its errors stop the proxies that use this kind, and are only warnings to the others.
    fn other_kind(&mut self, outer: &mut Reader<'_>, node: &Node<'_>) {
        let mut diagnostics = Diagnostics::default();
        let reader = &mut Reader {
            file: outer.file.clone(),
            text: outer.text,
            diagnostics: &mut diagnostics,
        };
        let spec = node.get("spec").unwrap_or(node);
        let metadata = self.metadata(reader, node, spec);
        let other = T::read(reader, node, spec, &metadata);
        self.parsed.others.extend(other);
        for mut diagnostic in diagnostics.iter().cloned() {
            if diagnostic.severity == Severity::Error && self.purpose == Purpose::Enforce {
                self.parsed.other_errors.push(diagnostic.clone());
                diagnostic.severity = Severity::Warning;
            }
            outer.diagnostics.push(diagnostic);
        }
    }

    fn metadata(&mut self, reader: &mut Reader<'_>, node: &Node<'_>, spec: &Node<'_>) -> Metadata {
        self.found(Content::Meant);
        let namespace = node.get("metadata").and_then(|it| it.get("namespace"));
        self.parsed.lacks_a_namespace |= namespace.and_then(Node::text).is_none_or(str::is_empty);
        metadata::read(reader, node, spec, self.options, self.purpose)
    }

    fn resource(&mut self, reader: &mut Reader<'_>, node: &Node<'_>, kind: Kind) {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let no_spec = Node {
            position: node.position,
            value: Value::Map([].into()),
        };
        let (spec, options) = (node.get("spec").unwrap_or(&no_spec), self.options);
        let metadata = self.metadata(reader, node, spec);
        let digest = HASHER.hash_one((spec, metadata.dry_run));
        let is_stripped = (self.workload).is_some_and(|it| !is_needed(&metadata, it, options));

        if kind != Kind::Authorization {
            metadata::forbid_dry_run(reader, node, &metadata);
        }
        let mut plaintext_warning = None;
        let spec = match kind {
            Kind::Authorization => {
                let mut policy = authorization::read(reader, spec, &metadata, options);
                plaintext_warning = lints::for_plaintext(reader, spec, &policy).map(Box::new);
                if is_stripped {
                    policy.rules = Vec::new();
                }
                Spec::Authorization(Arc::new(policy))
            }
            Kind::Peer => Spec::Peer(peer::read(reader, spec, &metadata, options)),
            Kind::Request => {
                let rules = request_authentication::read(reader, spec);
                Spec::Request(if is_stripped { Vec::new() } else { rules })
            }
        };
        let name = node.get("metadata").and_then(|it| it.get("name"));
        self.parsed.definitions.push(Definition {
            metadata: Arc::new(metadata),
            spec,
            name: name.map(|name| name.position),
            digest,
            plaintext_warning,
            is_stripped,
        });
    }
}

/// The kind of a security resource. Anything that nearly is one is an error, not another kind.
fn classify(
    reader: &mut Reader<'_>,
    node: &Node<'_>,
    api: &Node<'_>,
    kind: &Node<'_>,
) -> Option<Kind> {
    let api_version = reader.word(api, "apiVersion")?;
    let kind_name = reader.word(kind, "kind")?;
    let (group, version) = api_version.split_once('/').unwrap_or((api_version, ""));
    let is_our_kind = KINDS
        .iter()
        .any(|(name, _)| name.eq_ignore_ascii_case(kind_name));
    let is_near_group =
        group.len() < 64 && strsim::damerau_levenshtein(&group.to_ascii_lowercase(), GROUP) <= 2;

    if group == GROUP {
        if !VERSIONS.contains(&version) {
            let message = format!("unknown version {} of {GROUP}", quoted(version));
            reader.error(api, message, advice(version, &VERSIONS));
        }
        return reader.choice(node, "kind", &KINDS);
    }
    if is_near_group || (is_our_kind && (group.contains("istio") || !group.contains('.'))) {
        let message = format!("{} has no kind {}", quoted(api_version), quoted(kind_name));
        reader.error(api, message, format!("did you mean `{GROUP}/v1`?"));
    } else if is_our_kind {
        let message = format!("this {kind_name} is not Istio's, and is ignored");
        reader.warn(
            api,
            message,
            format!("Istio's has `apiVersion: {GROUP}/v1`"),
        );
    }
    None
}
