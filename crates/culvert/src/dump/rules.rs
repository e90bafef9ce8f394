//! The rules that each served workload is under, from whichever source, as they were compiled.

use culvert_mesh::View;
use culvert_policy::Engine;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InForce<'a, R> {
    workloads: Vec<String>,
    /// At a gateway, the entries whose own rules these are. `NAMESPACE/*` is all of a namespace's.
    #[serde(skip_serializing_if = "Option::is_none")]
    service_entry: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting_for: Option<String>,
    #[serde(flatten)]
    rules: R,
    #[serde(skip)]
    engine: &'a Engine,
}

/// `NAMESPACE/NAME`.
pub(crate) fn pod_name(view: &View) -> String {
    let local = view.local();
    format!("{}/{}", local.identity.namespace(), local.name)
}

/// Replicas share their rules, which are then shown once.
pub(super) fn in_force(views: &[View]) -> impl Serialize {
    let mut all = Vec::<InForce<'_, _>>::new();
    for view in views {
        let entries = view.egress().entry_policies().into_iter();
        let entries = entries.map(|(entry, engine)| (Some(entry), engine));
        for (service_entry, engine) in [(None, view.policy())].into_iter().chain(entries) {
            let waiting_for = view.awaited().map(ToString::to_string);
            let same = all.iter_mut().find(|it| {
                it.engine.shares_rules_with(engine)
                    && (&it.service_entry, &it.waiting_for) == (&service_entry, &waiting_for)
            });
            match same {
                Some(same) => same.workloads.push(pod_name(view)),
                None => all.push(InForce {
                    workloads: vec![pod_name(view)],
                    service_entry,
                    waiting_for,
                    rules: engine.dump(),
                    engine,
                }),
            }
        }
    }
    all
}
