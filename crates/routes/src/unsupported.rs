//! The kinds of resource that only Envoy can carry out.

use std::sync::Arc;

use culvert_policy::Target;
use serde_json::Value;

use crate::resource::{Problem, Resource, items};
use crate::waypoint::{Waypoint, covers, target};

/// The annotation that lets traffic go on without an extension, if it is `"true"`.
pub const SAFE_TO_SKIP: &str = "culvert/safe-to-skip";

/// Reports `resource` if it is meant for the waypoint. Returns the targets that it closes.
pub(crate) fn review(
    resource: &Arc<Resource>,
    waypoint: &Waypoint,
    problems: &mut Vec<Problem>,
) -> Vec<Target> {
    let (namespace, spec, kind) = (&resource.metadata.namespace, &resource.spec, &resource.kind);
    let targets = waypoint.targets_of(resource);
    let is_meant = match kind.as_str() {
        "TCPRoute" | "TLSRoute" => (items(&spec["parentRefs"]))
            .filter_map(|it| target(it, "Gateway", namespace))
            .any(|it| waypoint.answers_for(&it)),
        "VirtualService" => is_for_a_service(resource, waypoint),
        "Telemetry"
            if ["selector", "targetRef", "targetRefs"]
                .iter()
                .all(|it| spec[it].is_null()) =>
        {
            [&waypoint.namespace, &waypoint.root_namespace].contains(&namespace)
        }
        _ => !targets.is_empty(),
    };
    let annotation = (resource.metadata.annotations.iter()).find_map(|it| it.get(SAFE_TO_SKIP));
    // An extension may be what authenticates callers.
    let closes = matches!(&**kind, "EnvoyFilter" | "WasmPlugin" | "TrafficExtension")
        && annotation.is_none_or(|it| it != "true");
    if is_meant {
        problems.push(resource.problem(match closes {
            true => format!(
                "a {kind} needs Envoy, so what it targets refuses every caller; \
                 annotate it with {SAFE_TO_SKIP}: \"true\" if traffic may go on without it"
            ),
            false => format!("a {kind} is not supported, so traffic is served without it"),
        }));
    }
    if closes { targets } else { Vec::new() }
}

/// Whether a VirtualService routes the mesh's traffic for one of the waypoint's services.
fn is_for_a_service(resource: &Resource, waypoint: &Waypoint) -> bool {
    let mut gateways = items(&resource.spec["gateways"]).peekable();
    let hosts = items(&resource.spec["hosts"]).filter_map(Value::as_str);
    let mut hosts = hosts.map(|host| waypoint.qualify(&resource.metadata.namespace, host));
    (gateways.peek().is_none() || gateways.any(|it| it == "mesh"))
        && hosts.any(|host| (waypoint.services.iter()).any(|it| covers(&host, &it.hostname)))
}
