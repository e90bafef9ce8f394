//! The variants that a study compares, as plain data.

use anyhow::Result;

use super::egress::{Egress, EgressMode};
use super::jwt::Issuer;
use super::overrides::Overrides;
use super::policy::{Action, Policy, Rule};
use super::proxy::{Pair, Proxy};
use super::waypoint::Waypoint;
use crate::command_line::CommandLine;
use crate::tools::{Input, Tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plane {
    None,
    Proxies(Pair),
    Egress(Egress),
    Waypoint(Waypoint),
    Tunnel(Tunnel),
    /// Two plain TCP relays.
    Relay,
    Command(&'static Commands),
    /// Something that is already running, with its own server.
    Url(&'static str),
}

impl Plane {
    pub(crate) fn overrides(self) -> &'static Overrides {
        match self {
            Self::Proxies(pair) => pair.overrides,
            _ => Overrides::none(),
        }
    }

    /// The same plane with one node proxy for both pods, if its proxy can be that.
    pub(crate) fn with_node_proxy(self) -> Option<Self> {
        match self {
            Self::Proxies(
                pair @ Pair {
                    server: Proxy::Culvert | Proxy::Ztunnel,
                    mtls: true,
                    ..
                },
            ) => Some(Self::Proxies(Pair {
                node_proxy: true,
                ..pair
            })),
            _ => None,
        }
    }

    /// Whether the payload may stay inside a proxy that serves both pods.
    pub(crate) fn has_shortcut(self) -> bool {
        matches!(self, Self::Proxies(pair) if pair.node_proxy && pair.server == Proxy::Culvert)
    }

    /// Whether what leaves the client's pod must be unreadable.
    pub(crate) fn encrypts(self) -> bool {
        match self {
            Self::None | Self::Relay | Self::Command(_) | Self::Url(_) => false,
            Self::Proxies(pair) => pair.mtls,
            Self::Egress(egress) => egress.mode.has_mtls(),
            Self::Tunnel(_) | Self::Waypoint(_) => true,
        }
    }

    /// Whether it has processes of its own, whose CPU and memory can be read.
    pub(crate) fn has_proxies(self) -> bool {
        !matches!(
            self,
            Self::None
                | Self::Url(_)
                | Self::Tunnel(Tunnel::Wireguard | Tunnel::Ipsec | Tunnel::Cni)
        )
    }

    /// The `Authorization` header that requests need.
    pub(crate) fn authorization(self, issuer: &Issuer) -> Result<Option<String>> {
        match self {
            Self::Proxies(Pair { policy, .. }) if policy.issuers() > 0 => {
                let is_forged = policy.rule == Rule::JwtIssuer && !policy.admits_client;
                let token = issuer.token(policy.issuers(), is_forged)?;
                Ok(Some(format!("Bearer {token}")))
            }
            _ => Ok(None),
        }
    }

    /// The same plane set to refuse the client, if it can be, and what it then refuses.
    pub(crate) fn refusing(mut self) -> Option<(Self, &'static str)> {
        let case = match &mut self {
            Self::Proxies(Pair { policy, .. }) => {
                policy.admits_client = false;
                match (policy.rule, policy.action) {
                    (Rule::JwtIssuer, _) => "a token with a wrong signature",
                    (_, Action::Allow) => "a request that no rule allows",
                    (_, Action::Deny) => "a request that the last rule denies",
                }
            }
            Self::Egress(egress) if egress.mode != EgressMode::Bypass => {
                egress.admits_client = false;
                match egress.mode.has_mtls() {
                    true => "a caller that the gateway does not allow",
                    false => "a host that is not declared",
                }
            }
            Self::Waypoint(waypoint) => {
                waypoint.admits_client = false;
                "a caller that the waypoint does not allow"
            }
            _ => return None,
        };
        Some((self, case))
    }
}

/// A proxy in front of the application, and perhaps another beside the client.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Commands {
    pub(crate) client: Option<CommandLine>,
    pub(crate) server: CommandLine,
}

/// A data plane with its settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Variant {
    /// Names its files.
    pub(crate) id: &'static str,
    pub(crate) label: String,
    pub(crate) plane: Plane,
    /// Whether client and server are on different nodes.
    pub(crate) across_nodes: bool,
    /// The pods that share the load.
    pub(crate) clients: u32,
}

impl Variant {
    pub(crate) fn direct() -> Self {
        Self {
            id: "none",
            label: "No proxy".to_owned(),
            plane: Plane::None,
            across_nodes: false,
            clients: 1,
        }
    }

    /// Two proxies with mutual TLS between them.
    pub(crate) fn new(
        id: &'static str,
        label: impl Into<String>,
        [client, server]: [Proxy; 2],
        policy: Policy,
    ) -> Self {
        Self {
            id,
            label: label.into(),
            plane: Plane::Proxies(Pair {
                client: Some(client),
                server,
                node_proxy: false,
                policy,
                policy_files: None,
                overrides: Overrides::none(),
                mtls: true,
                access_log: false,
                metrics: true,
                http_metrics: false,
                max_buffered_mib: None,
            }),
            across_nodes: false,
            clients: 1,
        }
    }

    pub(crate) fn tools(&self) -> Vec<Tool> {
        let mut tools = match self.plane {
            Plane::None | Plane::Url(_) | Plane::Tunnel(Tunnel::Ipsec | Tunnel::Cni) => {
                return Vec::new();
            }
            Plane::Tunnel(Tunnel::Wireguard) => return vec![Tool::Wg],
            Plane::Tunnel(Tunnel::WireguardGo) => return vec![Tool::WireguardGo],
            Plane::Relay => return vec![Tool::Loadgen],
            Plane::Command(_) => Vec::new(),
            Plane::Proxies(pair) if pair.overrides.program.is_some() => Vec::new(),
            Plane::Proxies(pair) => (pair.client.into_iter().chain([pair.server]))
                .map(Proxy::tool)
                .collect(),
            Plane::Egress(egress) if egress.has_sni_proxy() => vec![Tool::Envoy, Tool::Nginx],
            Plane::Egress(egress) => vec![egress.proxy.tool()],
            Plane::Waypoint(waypoint) => vec![waypoint.proxy.tool()],
        };
        // Culvert issues every proxy's certificate.
        tools.push(Tool::Culvert);
        tools
    }

    /// Its tools, and the programs and files that its study names.
    pub(crate) fn inputs(&self) -> Vec<Input> {
        let mut inputs = Vec::from_iter(self.tools().into_iter().map(Input::from));
        match self.plane {
            Plane::Command(Commands { client, server }) => {
                inputs.extend(client.iter().chain([server]).map(|it| it.input()));
            }
            Plane::Proxies(pair) => {
                inputs.extend(pair.overrides.program.as_deref().map(Input::Program));
                let files = pair.policy_files.into_iter().flat_map(|it| &it.paths);
                inputs.extend(files.map(|path| Input::Data(path)));
            }
            _ => {}
        }
        inputs
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tunnel {
    Wireguard,
    /// ESP in transport mode, with AES-128-GCM and static keys.
    Ipsec,
    WireguardGo,
    /// Whatever a cluster's network plugin does between nodes.
    Cni,
}
