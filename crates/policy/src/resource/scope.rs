//! Notices resources that were loaded for a workload, and pass it by or cannot apply to it together.

use std::collections::BTreeSet;

use culvert_yaml::{Diagnostic, Diagnostics, Severity, quoted};

use super::rule::Action;
use super::{Metadata, Resources};
use crate::Workload;

const NAMESPACES_SHOWN: usize = 5;

impl Resources {
    /// Fails if it takes labels to tell what is enforced on a workload in `namespace`.
    pub fn require_no_selector(&self, namespace: &str) -> Result<(), Diagnostics> {
        require_no_selector(self, namespace)
    }

    /// A warning if none of them applies to `workload`, or none of the AuthorizationPolicies does.
    ///
    /// A wrong namespace or label is no error, and leaves the workload open to every caller.
    pub fn miss(&self, workload: &Workload) -> Option<String> {
        miss(self, workload)
    }

    /// A warning if the CUSTOM policies that apply to `workload` name more than one provider.
    pub fn provider_conflict(&self, workload: &Workload) -> Option<Diagnostic> {
        let mut custom = (self.authorization.iter())
            .filter_map(|it| Some((&it.metadata, it.spec.provider.as_deref()?)))
            .filter(|(metadata, _)| metadata.selects(workload, &self.options));
        let (_, first) = custom.next()?;
        let (found, other) = custom.find(|(_, provider)| *provider != first)?;
        let message = format!(
            "a workload can have one provider, and its policies name {} and {}, so whatever they match is denied",
            quoted(first),
            quoted(other)
        );
        let warning = Diagnostic::new(Severity::Warning, &found.file, message);
        Some(
            warning
                .on_line(found.line)
                .help("name the same one in each"),
        )
    }
}

/// Fails on the first enforced resource that selects workloads of `namespace` by their labels.
fn require_no_selector(resources: &Resources, namespace: &str) -> Result<(), Diagnostics> {
    let root = &resources.options.root_namespace;
    let authorization = (resources.authorization.iter())
        .filter(|r| !r.spec.dry_run && r.spec.action != Action::Audit)
        .map(|r| &r.metadata);
    let peer = resources.peer.iter().map(|r| &r.metadata);
    let request = resources.request.iter().map(|r| &r.metadata);
    let mut enforced = authorization
        .chain(peer.filter(|peer| peer.namespace != *root))
        .chain(request);
    let is_in_reach = |name: &str| name == namespace || name == root;
    let Some(found) = enforced.find(|one| one.has_labels() && is_in_reach(&one.namespace)) else {
        return Ok(());
    };
    let message = format!(
        "{}/{} has a selector, but the workload's labels are not given, so it would escape it",
        found.namespace, found.name
    );
    let help = "set workload.labels or ISTIO_METAJSON_LABELS; give {} if the workload has none";
    let error = Diagnostic::new(Severity::Error, &found.file, message);
    Err(error.on_line(found.line).help(help).into())
}

fn miss(resources: &Resources, workload: &Workload) -> Option<String> {
    let options = &resources.options;
    let authorization: Vec<_> = resources
        .authorization
        .iter()
        .map(|r| &*r.metadata)
        .collect();
    let is_ignored =
        |peer: &Metadata| peer.namespace == options.root_namespace && peer.has_labels();
    let peer = resources.peer.iter().map(|r| &*r.metadata);
    let request = resources.request.iter().map(|r| &*r.metadata);
    let authentication: Vec<_> = peer
        .filter(|peer| !is_ignored(peer))
        .chain(request)
        .collect();

    let applies = |all: &[&Metadata]| all.iter().any(|one| one.selects(workload, options));
    let (kind, missed) = match (applies(&authorization), applies(&authentication)) {
        (false, false) if !resources.is_empty() => {
            ("resource", [authorization, authentication].concat())
        }
        (false, true) if !authorization.is_empty() => ("AuthorizationPolicy", authorization),
        _ => return None,
    };

    let namespaces: BTreeSet<_> = missed.iter().map(|one| one.namespace.as_str()).collect();
    let is_in_reach = |name: &&str| *name == workload.namespace || *name == options.root_namespace;
    let advice = if namespaces.is_empty() || namespaces.iter().any(is_in_reach) {
        "check their selectors".to_owned()
    } else {
        let shown = namespaces.iter().take(NAMESPACES_SHOWN);
        let shown: Vec<_> = shown.map(|name| quoted(name)).collect();
        let more = if shown.len() < namespaces.len() {
            " and others"
        } else {
            ""
        };
        format!("those loaded are in {}{more}", shown.join(", "))
    };
    Some(format!(
        "no {kind} selects this workload ({}); {advice}",
        describe(workload)
    ))
}

fn describe(workload: &Workload) -> String {
    let labels = workload.labels.iter();
    let labels: Vec<_> = labels
        .map(|(key, value)| quoted(&format!("{key}={value}")))
        .collect();
    let namespace = quoted(&workload.namespace);
    match labels.is_empty() {
        true => format!("namespace {namespace}, no labels"),
        false => format!("namespace {namespace}, labels {}", labels.join(", ")),
    }
}
