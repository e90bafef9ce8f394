//! ztunnel in dedicated mode, with local YAML for its configuration and `culvert ca` as its CA.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use culvert_netns::PACKET_MARK;

use super::{HBONE_PORT, OUTBOUND_PORT, Route, Rule, Running, WORKERS};
use crate::place::{Side, Site};
use crate::tools::Tool;

const CA_PORT: u16 = 15012;

pub(super) fn start(site: &Site, side: Side, route: &Route) -> Result<Running> {
    let policy = route.policy;
    ensure!(
        (policy.rule, policy.count) == (Rule::Principal, 1),
        "the ztunnel adapter cannot express {}",
        policy.description()
    );
    let policies = match side {
        Side::Client => "[]".to_owned(),
        Side::Server => format!(
            "
  - {{name: bench, namespace: default, scope: Namespace, action: Allow, dryRun: false,
     rules: [[[{{principals: [!Exact {}]}}]]]}}",
            policy.principal()
        ),
    };
    let mut command = site.bench.tools.command(Tool::Ztunnel)?;
    let port = capture(site, side, &policies, &mut command)?;

    let ca_dir = site.bench.ca_dir()?;
    let mut serve = site.bench.tools.command(Tool::Culvert)?;
    serve.args(["ca", "serve", "--listen", &format!("127.0.0.1:{CA_PORT}")]);
    serve.arg("--ca-dir").arg(&ca_dir);
    let ca = site.start(side, &format!("{} CA", side.name()), &mut serve)?;
    ca.wait_until_listening(CA_PORT)?;

    command.env("CA_ADDRESS", format!("https://localhost:{CA_PORT}"));
    command.env("CA_ROOT_CA", ca_dir.join("root-cert.pem"));
    command.env("AUTH_TOKEN", "unused");
    Ok(Running {
        helper: Some(ca),
        ..Running::start(site, side, &mut command, port)?
    })
}

/// Redirects the side's traffic, and gives `command` ztunnel's environment and local YAML.
/// Returns the port on which the proxy will take that side's traffic.
pub(super) fn capture(
    site: &Site,
    side: Side,
    policies: &str,
    command: &mut Command,
) -> Result<u16> {
    let pod = site.pod(side).context("capture needs network namespaces")?;
    pod.capture()?;
    let workloads = [Side::Client, Side::Server].map(|side| {
        let (name, ip) = (side.name(), site.ip(side));
        format!(
            "  - {{uid: cluster1//v1/Pod/default/{name}, name: {name}, namespace: default,
     serviceAccount: {name}, trustDomain: cluster.local, workloadIps: [{ip}],
     protocol: HBONE, node: {name}, network: \"\", services: {{}}}}\n"
        )
    });
    let (name, workloads) = (side.name(), workloads.concat());
    let mesh = format!("workloads:\n{workloads}services: []\npolicies: {policies}\n");
    let mesh = site.configure(&format!("{name}.yaml"), &mesh)?;
    command.env("LOCAL_XDS_PATH", mesh).envs([
        // Empty, not unset: unset means a control plane on localhost.
        ("XDS_ADDRESS", ""),
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", &format!("default/{name}/{name}")),
        ("NODE_NAME", name),
        ("PACKET_MARK", &PACKET_MARK.to_string()),
        ("ISTIO_META_DNS_CAPTURE", "false"),
        ("ZTUNNEL_WORKER_THREADS", &WORKERS.to_string()),
        // The access log is at `info`.
        ("RUST_LOG", "warn"),
    ]);
    Ok(match side {
        Side::Client => OUTBOUND_PORT,
        Side::Server => HBONE_PORT,
    })
}
