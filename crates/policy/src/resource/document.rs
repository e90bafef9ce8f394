//! Sorts the documents of a set of files by kind, and hands each to its reader.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde::de::IgnoredAny;

use super::reader::{Reader, advice};
use super::traps::PlaintextTraps;
use super::{
    Options, Resource, Resources, authorization, metadata, peer, request_authentication,
    service_entry,
};
use crate::input::yaml::{Documents, Node, Value};
use crate::input::{Diagnostic, Diagnostics, File, Severity, quoted};

const GROUP: &str = "security.istio.io";
const VERSIONS: [&str; 2] = ["v1", "v1beta1"];
const KINDS: [(&str, Kind); 3] = [
    ("AuthorizationPolicy", Kind::Authorization),
    ("PeerAuthentication", Kind::Peer),
    ("RequestAuthentication", Kind::Request),
];
const FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Enforce,
    Validate,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Authorization,
    Peer,
    Request,
}

/// Reads all that can be read. Errors are left among the result's warnings.
pub(super) fn read(files: &[File], options: &Options, purpose: Purpose) -> Resources {
    let mut loader = Loader {
        resources: Resources::empty(options),
        purpose,
        defined: HashMap::new(),
        hasher: RandomState::new(),
        strays: Diagnostics::default(),
        plaintext: PlaintextTraps::default(),
    };
    let mut diagnostics = Diagnostics::default();
    for file in files {
        match file.text() {
            Ok(text) => loader.file(&mut Reader {
                file: file.name.as_str().into(),
                text: json_stream_as_array(&text).as_deref().unwrap_or(&text),
                diagnostics: &mut diagnostics,
            }),
            Err(error) => diagnostics.append(error),
        }
    }
    loader.finish(files, diagnostics)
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

struct Loader {
    resources: Resources,
    purpose: Purpose,
    defined: HashMap<(Kind, String, String), Definition>,
    hasher: RandomState,
    /// Documents that are not Kubernetes resources at all.
    strays: Diagnostics,
    plaintext: PlaintextTraps,
}

struct Definition {
    file: Arc<str>,
    line: u32,
    digest: u64,
}

impl Loader {
    fn file(&mut self, reader: &mut Reader<'_>) {
        for document in Documents::new(reader.text) {
            match document {
                Ok(node) => self.document(reader, &node),
                Err(error) => reader
                    .diagnostics
                    .push(error.diagnostic(&reader.file, reader.text)),
            }
        }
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
            Value::Map(_) => self
                .strays
                .push(not_a_resource(reader, node, Severity::Warning)),
            Value::Scalar { .. } => {
                let diagnostic = not_a_resource(reader, node, Severity::Error);
                reader.diagnostics.push(diagnostic);
            }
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
        } else if service_entry::is_meant(version.text().unwrap_or_default(), kind_name)
            && KINDS.iter().all(|(name, _)| *name != kind_name)
        {
            reader.entries(node, "a resource");
            self.service_entry(reader, node);
        } else {
            // Without a `---`, a policy would hide as repeated keys of the resource before it.
            reader.entries(node, "a resource");
        }
    }

    /// Its errors are only warnings here, and stop the proxies that ask for the entries.
    fn service_entry(&mut self, outer: &mut Reader<'_>, node: &Node<'_>) {
        let mut diagnostics = Diagnostics::default();
        let reader = &mut Reader {
            file: outer.file.clone(),
            text: outer.text,
            diagnostics: &mut diagnostics,
        };
        let (spec, options) = (node.get("spec").unwrap_or(node), &self.resources.options);
        let metadata = metadata::read(reader, node, spec, options, self.purpose);
        let entry = service_entry::read(reader, node, spec, &metadata);
        self.resources.entries.extend(entry);
        for mut diagnostic in diagnostics.iter().cloned() {
            if diagnostic.severity == Severity::Error {
                self.resources.entry_errors.push(diagnostic.clone());
            }
            diagnostic.severity = Severity::Warning;
            outer.diagnostics.push(diagnostic);
        }
    }

    fn resource(&mut self, reader: &mut Reader<'_>, node: &Node<'_>, kind: Kind) {
        let no_spec = Node {
            position: node.position,
            value: Value::Map([].into()),
        };
        let spec = node.get("spec").unwrap_or(&no_spec);
        let options = &self.resources.options;
        let metadata = metadata::read(reader, node, spec, options, self.purpose);

        let digest = self.hasher.hash_one((spec, metadata.dry_run));
        let key = (kind, metadata.namespace.clone(), metadata.name.clone());
        let name = node
            .get("metadata")
            .and_then(|metadata| metadata.get("name"));
        if let (Some(first), Some(name)) = (self.defined.get(&key), name) {
            let id = quoted(&format!("{}/{}", key.1, key.2));
            let message = format!("{id} is already defined at {}:{}", first.file, first.line);
            if first.digest == digest {
                return reader.warn(name, message, "the two are the same, so remove one");
            }
            reader.error(
                name,
                message,
                "a cluster would keep only one of them; rename or remove one",
            );
        }
        let (file, line) = (reader.file.clone(), metadata.line);
        self.defined.insert(key, Definition { file, line, digest });

        if kind != Kind::Authorization {
            metadata::forbid_dry_run(reader, node, &metadata);
        }
        match kind {
            Kind::Authorization => {
                let policy = authorization::read(reader, spec, &metadata, options);
                self.plaintext
                    .note(reader, spec, &policy, self.resources.authorization.len());
                self.resources.authorization.push(Resource {
                    metadata,
                    spec: Arc::new(policy),
                });
            }
            Kind::Peer => {
                let spec = peer::read(reader, spec, &metadata, options);
                self.resources.peer.push(Resource { metadata, spec });
            }
            Kind::Request => {
                let spec = request_authentication::read(reader, spec);
                self.resources.request.push(Resource { metadata, spec });
            }
        }
    }

    fn finish(mut self, files: &[File], mut diagnostics: Diagnostics) -> Resources {
        self.plaintext.report(&self.resources, &mut diagnostics);
        // Beside real resources, a stray document is a values file or the like. Alone, it means
        // that the wrong file was named, and to go on would be to allow everything.
        for mut stray in self.strays.iter().cloned() {
            if self.resources.is_empty() {
                stray.severity = Severity::Error;
            }
            diagnostics.push(stray);
        }
        if let (true, Some(file)) = (
            self.resources.is_empty()
                && self.resources.entries.is_empty()
                && diagnostics.errors() == 0,
            files.first(),
        ) {
            let message = "no Istio security resource was found, so everything is allowed";
            let warning = Diagnostic::new(Severity::Warning, &file.name, message);
            diagnostics.push(warning.help("check that this is the right path"));
        }
        diagnostics.sort();
        self.resources.warnings = diagnostics;
        self.resources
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

fn not_a_resource(reader: &Reader<'_>, node: &Node<'_>, severity: Severity) -> Diagnostic {
    let help = "a resource is a mapping with `apiVersion` and `kind`";
    reader.describe(
        severity,
        node.position,
        "this is not a Kubernetes resource",
        help,
    )
}
