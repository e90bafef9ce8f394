//! What a proxy asks of its policy files, at start-up and at each reload.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use culvert_mesh::egress::{Egress, Settings};
use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::{Options, Resources, Workload};
use culvert_routes::{Resource, Routes};
use culvert_yaml::{Diagnostic, Diagnostics, Severity};

use crate::PolicySource;

/// Fails on whatever in `files` would stop a proxy in the default namespace of `options`.
/// Otherwise gives the warnings that depend on its workload.
///
/// `egress` is given for a proxy that reads ServiceEntries.
pub fn check_policy_files(
    files: &[Arc<PolicyFile>],
    options: &Options,
    policy: &PolicySource,
    egress: Option<&Arc<Settings>>,
) -> Result<Diagnostics, Diagnostics> {
    let namespace = options.default_namespace.as_deref().unwrap_or("default");
    let workload = Workload {
        namespace: namespace.to_owned(),
        labels: policy.labels.clone(),
        ..Workload::default()
    };
    let (resources, entries) = Resources::parse_for(files, options, &workload)?;
    resources.require_content()?;
    if !policy.knows_labels() {
        resources.require_no_selector(namespace)?;
    }
    if let Some(settings) = egress {
        Egress::new(settings.clone(), &entries?, namespace)?;
    }
    let conflict = resources.provider_conflict(&workload);
    Ok(conflict.map(Diagnostics::from).unwrap_or_default())
}

/// The routes and the like in a waypoint's files. Fails on one that could not be served as it is written.
pub fn read_routes(
    files: &[Arc<PolicyFile>],
    namespace: &str,
) -> Result<Vec<Arc<Resource>>, Diagnostics> {
    let (mut all, mut names) = (Vec::new(), BTreeSet::new());
    for file in files {
        for (resource, lines) in Resource::read(file, namespace)? {
            let error = |why: &dyn Display, line| {
                Diagnostic::new(Severity::Error, &file.name, format!("{resource}: {why}"))
                    .on_line(line)
            };
            if !names.insert(resource.to_string()) {
                return Err(
                    error(&"it is defined twice; rename or remove one", lines.start).into(),
                );
            }
            if let Err(mistake) = Routes::check(&resource) {
                let line = mistake.rule.and_then(|index| lines.rules.get(index));
                return Err(error(&mistake, *line.unwrap_or(&lines.start)).into());
            }
            all.push(resource.into());
        }
    }
    Ok(all)
}
