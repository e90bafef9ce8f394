//! The names in a route that lead nowhere.
//!
//! In a cluster, most routes are another proxy's, and istiod gives each a status. Those in a
//! waypoint's own files are meant for it.

use crate::resource::{Resource, items};
use crate::routes::is_route;
use crate::waypoint::{Waypoint, target};

impl Waypoint {
    /// A sentence for each. `has_port` is asked about a namespace, a hostname and a port.
    pub fn stray_references(
        &self,
        route: &Resource,
        has_port: impl Fn(&str, &str, u64) -> bool,
    ) -> Vec<String> {
        if !is_route(route) {
            return Vec::new();
        }
        let (namespace, mut strays) = (&route.metadata.namespace, Vec::new());
        let parents = || items(&route.spec["parentRefs"]);
        if parents().next().is_none() {
            strays.push("it has no parentRefs, and so no effect".to_owned());
        }
        for reference in parents() {
            let Some(parent) = target(reference, "Gateway", namespace) else {
                strays.push("one of its parentRefs has no name".to_owned());
                continue;
            };
            match (self.service(&parent), reference["port"].as_u64()) {
                (None, _) if !self.answers_for(&parent) => {
                    strays.push(format!(
                        "its parent {parent} is not a service of this waypoint"
                    ));
                }
                (Some(it), Some(port)) if !has_port(&parent.namespace, &it.hostname, port) => {
                    strays.push(format!("its parent {parent} has no port {port}"));
                }
                _ => {}
            }
        }
        for reference in items(&route.spec["rules"]).flat_map(|it| items(&it["backendRefs"])) {
            let backend = target(reference, "Service", namespace).filter(|it| it.kind == "Service");
            if let Some((it, port)) = backend.zip(reference["port"].as_u64())
                && !has_port(&it.namespace, &self.hostname(&it.namespace, &it.name), port)
            {
                strays.push(format!(
                    "the mesh has no {it} with port {port}, so that backend's share gets 500"
                ));
            }
        }
        strays
    }
}
