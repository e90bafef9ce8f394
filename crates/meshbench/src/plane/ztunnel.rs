//! ztunnel in dedicated mode, with local YAML for its configuration and `culvert ca` as its CA.

use std::process::Command;

use anyhow::{Result, bail};
use culvert_netns::PACKET_MARK;

use super::{Action, HBONE_PORT, INBOUND_PORT, OUTBOUND_PORT, Pair, Rule, Running, WORKERS};
use crate::place::{Side, Site};
use crate::tools::Tool;

const CA_PORT: u16 = 15012;

/// What ztunnel's environment and local YAML tell a proxy.
pub(super) struct Mesh {
    members: &'static [Side],
    hbone: bool,
    access_log: bool,
    /// Items of a YAML list.
    policies: Vec<String>,
}

impl Mesh {
    pub(super) const CLIENT_ALONE: Self = Self {
        members: &[Side::Client],
        hbone: true,
        access_log: false,
        policies: Vec::new(),
    };

    pub(super) fn of(pair: Pair) -> Self {
        Self {
            members: &[Side::Client, Side::Server],
            hbone: pair.mtls,
            access_log: pair.access_log,
            policies: Vec::new(),
        }
    }
}

pub(super) fn start(site: &Site, side: Side, pair: Pair) -> Result<Running> {
    let mut mesh = Mesh::of(pair);
    if side == Side::Server {
        mesh.policies = policies(site, pair)?;
    }
    let mut command = site.bench.tools.command(Tool::Ztunnel)?;
    let port = capture(site, side, &mesh, &mut command)?;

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

fn policies(site: &Site, Pair { policy, .. }: Pair) -> Result<Vec<String>> {
    let (field, before, after) = match policy.rule {
        Rule::Principal => ("principals", "!Exact ", ""),
        Rule::SourceIp => ("sourceIps", "", "/32"),
        _ => bail!("ztunnel cannot enforce {}", policy.description()),
    };
    let action = match policy.action {
        Action::Allow => "Allow",
        Action::Deny => "Deny",
    };
    let rule = |values: &Vec<String>| {
        let values = Vec::from_iter(values.iter().map(|value| format!("{before}{value}{after}")));
        format!("[[{{{field}: [{}]}}]]", values.join(", "))
    };
    let all = policy.policies(site.ip(Side::Client));
    let items = all.iter().enumerate().map(|(index, rules)| {
        let rules = Vec::from_iter(rules.iter().map(rule)).join(", ");
        format!(
            "
  {{name: bench-{index:05}, namespace: default, scope: Namespace, action: {action}, dryRun: false,
   rules: [{rules}]}}"
        )
    });
    Ok(items.collect())
}

/// Redirects the side's traffic, and gives `command` ztunnel's environment and local YAML.
/// Returns the port on which the proxy will take that side's traffic.
pub(super) fn capture(site: &Site, side: Side, mesh: &Mesh, command: &mut Command) -> Result<u16> {
    site.namespace(side)?.capture()?;
    let protocol = if mesh.hbone { "HBONE" } else { "TCP" };
    let workloads = mesh.members.iter().map(|side| {
        let (name, ip) = (side.name(), site.ip(*side));
        format!(
            "  - {{uid: cluster1//v1/Pod/default/{name}, name: {name}, namespace: default,
     serviceAccount: {name}, trustDomain: cluster.local, workloadIps: [{ip}],
     protocol: {protocol}, node: {name}, network: \"\", services: {{}}}}\n"
        )
    });
    let (name, workloads) = (side.name(), String::from_iter(workloads));
    let policies = mesh.policies.join(",");
    let local = format!("workloads:\n{workloads}services: []\npolicies: [{policies}]\n");
    let local = site.configure(&format!("{name}.yaml"), &local)?;
    command.env("LOCAL_XDS_PATH", local).envs([
        // Empty, not unset: unset means a control plane on localhost.
        ("XDS_ADDRESS", ""),
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", &format!("default/{name}/{name}")),
        ("NODE_NAME", name),
        ("PACKET_MARK", &PACKET_MARK.to_string()),
        ("ISTIO_META_DNS_CAPTURE", "false"),
        ("ZTUNNEL_WORKER_THREADS", &WORKERS.to_string()),
        (
            "RUST_LOG",
            if mesh.access_log {
                "warn,access=info"
            } else {
                "warn"
            },
        ),
    ]);
    Ok(match side {
        Side::Client => OUTBOUND_PORT,
        _ if mesh.hbone => HBONE_PORT,
        _ => INBOUND_PORT,
    })
}
