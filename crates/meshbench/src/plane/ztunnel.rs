//! ztunnel in dedicated mode, with local YAML for its configuration and `culvert ca` as its CA.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use culvert_netns::PACKET_MARK;

use super::adapter::Running;
use super::{Action, HBONE_PORT, INBOUND_PORT, OUTBOUND_PORT, Pair, Rule, WORKERS};
use crate::place::{Side, Testbed};
use crate::process::Process;
use crate::tools::Tool;

const CA_PORT: u16 = 15012;

/// What ztunnel's environment and local YAML tell a proxy.
pub(crate) struct Mesh {
    members: &'static [Side],
    hbone: bool,
    access_log: bool,
    /// Items of a YAML list.
    pub(super) policies: Vec<String>,
    /// Whether its members are all on the server's node.
    has_one_node: bool,
}

impl Mesh {
    pub(super) const CLIENT_ALONE: Self = Self {
        members: &[Side::Client],
        hbone: true,
        access_log: false,
        policies: Vec::new(),
        has_one_node: false,
    };

    pub(crate) fn of(pair: Pair) -> Self {
        Self {
            members: &[Side::Client, Side::Server],
            hbone: pair.mtls,
            access_log: pair.access_log,
            policies: Vec::new(),
            has_one_node: pair.node_proxy,
        }
    }

    pub(crate) fn local_yaml(&self, addresses: impl Fn(Side) -> Vec<Ipv4Addr>) -> String {
        let protocol = if self.hbone { "HBONE" } else { "TCP" };
        let workloads = self.members.iter().map(|side| {
            let (name, ips) = (side.name(), addresses(*side));
            let node = if self.has_one_node {
                Side::Server.name()
            } else {
                name
            };
            format!(
                "  - {{uid: cluster1//v1/Pod/default/{name}, name: {name}, namespace: default,
     serviceAccount: {name}, trustDomain: cluster.local, workloadIps: {ips:?},
     protocol: {protocol}, node: {node}, network: \"\", services: {{}}}}\n"
            )
        });
        let (workloads, policies) = (String::from_iter(workloads), self.policies.join(","));
        format!("workloads:\n{workloads}services: []\npolicies: [{policies}]\n")
    }

    pub(crate) fn environment(&self, side: Side, local_yaml: &Path) -> [(&'static str, String); 8] {
        let name = side.name();
        let log = if self.access_log {
            "warn,access=info,handover=info"
        } else {
            "warn,handover=info"
        };
        [
            ("LOCAL_XDS_PATH", &*local_yaml.to_string_lossy()),
            // Empty, not unset: unset means a control plane on localhost.
            ("XDS_ADDRESS", ""),
            ("PROXY_MODE", "dedicated"),
            ("PROXY_WORKLOAD_INFO", &format!("default/{name}/{name}")),
            ("NODE_NAME", name),
            ("ISTIO_META_DNS_CAPTURE", "false"),
            ("ZTUNNEL_WORKER_THREADS", &WORKERS.to_string()),
            ("RUST_LOG", log),
        ]
        .map(|(name, value)| (name, value.to_owned()))
    }
}

pub(super) fn start(testbed: &Testbed, side: Side, pair: Pair) -> Result<Running> {
    testbed.namespace(side)?.capture()?;
    let ca = start_ca(testbed, side)?;
    let (mut command, port) = command(testbed, side, pair)?;
    Ok(Running {
        helpers: vec![ca],
        ..Running::start(testbed, side, &mut command, port)?
    })
}

pub(super) fn start_ca(testbed: &Testbed, side: Side) -> Result<Process> {
    let mut serve = testbed.bench.tools.command(Tool::Culvert)?;
    serve.args(["ca", "serve", "--listen", &format!("127.0.0.1:{CA_PORT}")]);
    serve.arg("--ca-dir").arg(testbed.bench.ca_dir()?);
    let ca = testbed.start(side, &format!("{} CA", side.name()), &mut serve)?;
    ca.wait_until_listening(CA_PORT)?;
    Ok(ca)
}

/// Starts another in the place of one that has stopped.
pub(super) fn start_again(testbed: &Testbed, side: Side, pair: Pair) -> Result<Process> {
    let (mut command, port) = command(testbed, side, pair)?;
    Ok(Running::start(testbed, side, &mut command, port)?.process)
}

fn command(testbed: &Testbed, side: Side, pair: Pair) -> Result<(Command, u16)> {
    let mut mesh = Mesh::of(pair);
    if side == Side::Server {
        mesh.policies = policies(testbed, pair)?;
    }
    let mut command = testbed.proxy_command(Tool::Ztunnel)?;
    let port = configure(testbed, side, &mesh, &mut command)?;
    use_ca(testbed, &mut command)?;
    Ok((command, port))
}

/// Points `command` at the CA that [`start_ca`] starts.
pub(super) fn use_ca(testbed: &Testbed, command: &mut Command) -> Result<()> {
    command.env("CA_ADDRESS", format!("https://localhost:{CA_PORT}"));
    command.env("CA_ROOT_CA", testbed.bench.ca_dir()?.join("root-cert.pem"));
    command.env("AUTH_TOKEN", "unused");
    Ok(())
}

pub(super) fn policies(testbed: &Testbed, Pair { policy, .. }: Pair) -> Result<Vec<String>> {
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
    let all = policy.policies(testbed.policy_context());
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
pub(super) fn capture(
    testbed: &Testbed,
    side: Side,
    mesh: &Mesh,
    command: &mut Command,
) -> Result<u16> {
    testbed.namespace(side)?.capture()?;
    configure(testbed, side, mesh, command)
}

pub(super) fn configure(
    testbed: &Testbed,
    side: Side,
    mesh: &Mesh,
    command: &mut Command,
) -> Result<u16> {
    let local = mesh.local_yaml(|side| vec![testbed.ip(side)]);
    let local = testbed.configure(&format!("{}.yaml", side.name()), &local)?;
    command.envs(mesh.environment(side, &local));
    command.env("PACKET_MARK", PACKET_MARK.to_string());
    Ok(match side {
        Side::Client => OUTBOUND_PORT,
        _ if mesh.hbone => HBONE_PORT,
        _ => INBOUND_PORT,
    })
}
