//! Culvert as the waypoint, with its route and its policy in a file.

use anyhow::Result;

use super::{SERVICE, Waypoint, mesh, prefixes};
use crate::place::{Side, Testbed};
use crate::plane::adapter::Running;
use crate::plane::{HBONE_PORT, istio};

const TARGET: &str = "{group: '', kind: Service, name: server}";

pub(super) fn start(testbed: &Testbed, waypoint: Waypoint, port: u16) -> Result<Running> {
    let mut command = mesh::command(testbed, Side::Gateway, port)?;
    command.args(["waypoint", "--gateway", "waypoint", "--policies"]);
    command.arg(testbed.configure("resources.yaml", &resources(waypoint))?);
    Running::start(testbed, Side::Gateway, &mut command, HBONE_PORT)
}

fn resources(waypoint: Waypoint) -> String {
    let (principal, port) = (waypoint.allowed_principal(), SERVICE.port());
    let spec = format!(
        "  targetRefs: [{TARGET}]\n  rules: [{{from: [{{source: {{principals: [{principal}]}}}}]}}]\n"
    );
    let policy = istio::resource("AuthorizationPolicy", "default", "server", &spec);
    let rules = String::from_iter(prefixes().map(|prefix| {
        format!(
            "    - matches: [{{path: {{type: PathPrefix, value: {prefix}}}}}]
      backendRefs: [{{name: server, port: {port}}}]\n"
        )
    }));
    format!(
        "{policy}---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{name: server, namespace: default}}
spec:
  parentRefs: [{TARGET}]
  rules:
{rules}"
    )
}
