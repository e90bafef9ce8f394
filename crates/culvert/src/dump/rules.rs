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
    /// The same for a Service at a waypoint. For a pod, `IP:PORT` of the Service whose rules it applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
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
        let targets = view.target_policies().in_force().into_iter();
        let targets = targets.map(|(target, engine)| {
            let name = Some(format!("{}/{}", target.namespace, target.name));
            match &*target.kind {
                "Service" => (None, name, engine),
                _ => (name, None, engine),
            }
        });
        let services = view.policy().services().iter();
        let services = services.map(|it| (None, Some(it.address.to_string()), &it.engine));
        let own = [(None, None, view.policy())].into_iter();
        for (service_entry, service, engine) in own.chain(targets).chain(services) {
            let waiting_for = view.awaited().map(ToString::to_string);
            let same = all.iter_mut().find(|it| {
                it.engine.shares_rules_with(engine)
                    && (&it.service_entry, &it.service, &it.waiting_for)
                        == (&service_entry, &service, &waiting_for)
            });
            match same {
                Some(same) => same.workloads.push(pod_name(view)),
                None => all.push(InForce {
                    workloads: vec![pod_name(view)],
                    service_entry,
                    service,
                    waiting_for,
                    rules: engine.dump(),
                    engine,
                }),
            }
        }
    }
    all
}
