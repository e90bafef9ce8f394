//! Notices resources that were loaded for a workload and pass it by.

use std::collections::BTreeSet;

use super::{Metadata, Resources};
use crate::Workload;
use crate::input::quoted;

const NAMESPACES_SHOWN: usize = 5;

pub(super) fn miss(resources: &Resources, workload: &Workload) -> Option<String> {
    let options = &resources.options;
    let authorization: Vec<_> = resources
        .authorization
        .iter()
        .map(|r| &r.metadata)
        .collect();
    let is_ignored =
        |peer: &Metadata| peer.namespace == options.root_namespace && peer.has_labels();
    let peer = resources.peer.iter().map(|r| &r.metadata);
    let request = resources.request.iter().map(|r| &r.metadata);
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
