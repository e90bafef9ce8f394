//! Joins parsed files into one set, and finds what is wrong only with the set.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use culvert_yaml::{Diagnostic, Diagnostics, File, Severity, quoted};

use super::document::{self, Content, Definition, Parsed, Spec};
use super::{Options, OtherKind, Others, Resource, Resources, lints};

/// The advice for policies that are missing.
pub const NO_POLICIES_HELP: &str = "restore the policies; to have none on purpose, \
    leave a .yaml file that holds only the line `# no policies`";

/// Errors are left among the result's warnings.
pub(super) fn merge<T: OtherKind>(
    files: &[(&File, Arc<Parsed<T>>)],
    options: &Options,
) -> (Resources, Others<T>) {
    let (mut others, mut other_errors) = (Vec::new(), Diagnostics::default());
    let mut resources = Resources::empty(options);
    let mut diagnostics = Diagnostics::default();
    let (mut defined, mut suspects) = (HashMap::new(), Vec::new());
    for (file, parsed) in files {
        diagnostics.append(&parsed.diagnostics);
        others.extend_from_slice(&parsed.others);
        other_errors.append(&parsed.other_errors);
        let text = LazyCell::new(|| document::source(file).unwrap_or_default());
        for definition in &parsed.definitions {
            let metadata = &definition.metadata;
            let key = (definition.spec.kind(), &metadata.namespace, &metadata.name);
            if let (Some(&first), Some(name)) = (defined.get(&key), definition.name) {
                diagnostics.push(repeated(first, definition).at(&text, name));
                continue;
            }
            defined.insert(key, definition);
            let index = resources.authorization.len();
            let suspect = definition.plaintext_warning.as_deref();
            suspects.extend(suspect.map(|warning| (index, warning)));
            add(definition, &mut resources);
        }
    }
    lints::report_plaintext(suspects, &resources, &mut diagnostics);

    let needs_content = diagnostics.errors() == 0 && other_errors.is_empty();
    resources.absent = absent(files, needs_content);
    diagnostics.sort();
    resources.warnings = diagnostics;
    match other_errors.is_empty() {
        true => (resources, Ok(others)),
        false => (resources, Err(other_errors)),
    }
}

fn add(definition: &Definition, resources: &mut Resources) {
    let metadata = definition.metadata.clone();
    match &definition.spec {
        Spec::Authorization(spec) => resources.authorization.push(Resource {
            metadata,
            spec: spec.clone(),
        }),
        Spec::Peer(spec) => resources.peer.push(Resource {
            metadata,
            spec: spec.clone(),
        }),
        Spec::Request(spec) => resources.request.push(Resource {
            metadata,
            spec: spec.clone(),
        }),
    }
}

fn repeated(first: &Definition, second: &Definition) -> Diagnostic {
    let (severity, help) = match first.digest == second.digest {
        true => (Severity::Warning, "the two are the same, so remove one"),
        false => (
            Severity::Error,
            "a cluster would keep only one of them; rename or remove one",
        ),
    };
    let first = &first.metadata;
    let id = quoted(&format!("{}/{}", first.namespace, first.name));
    let message = format!("{id} is already defined at {}:{}", first.file, first.line);
    Diagnostic::new(severity, &second.metadata.file, message).help(help)
}

/// The files that are blank, or else the first if the set `needs_content` and has none.
fn absent<T: OtherKind>(files: &[(&File, Arc<Parsed<T>>)], needs_content: bool) -> Diagnostics {
    let error = |file: &File, message: &str| {
        Diagnostic::new(Severity::Error, &file.name, message).help(NO_POLICIES_HELP)
    };
    let mut errors = Diagnostics::default();
    for (file, _) in files.iter().filter(|it| it.1.content == Content::Blank) {
        errors.push(error(file, "the file holds no resource"));
    }
    let is_meant = files.iter().any(|it| it.1.content == Content::Meant);
    if let Some((file, _)) = files.first()
        && needs_content
        && errors.is_empty()
        && !is_meant
    {
        let subject = match files.len() {
            1 => "the file holds no",
            _ => "neither this file nor any other holds an",
        };
        let other = T::NAME
            .map(|kind| format!(" or {kind}"))
            .unwrap_or_default();
        errors.push(error(
            file,
            &format!("{subject} Istio security resource{other}"),
        ));
    }
    errors
}
