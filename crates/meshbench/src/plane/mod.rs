//! Data planes: what stands between the load generator and the application.
//!
//! Each proxy has one adapter, which configures and starts it on one side.

mod culvert;
mod envoy;
mod istio;
mod jwt;
mod ztunnel;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use culvert_results::format::count;
pub(crate) use jwt::Issuer;

use crate::place::{Side, Site};
use crate::process::{Memory, Process};
use crate::tools::Tool;

/// Data-path threads of every proxy.
pub(crate) const WORKERS: usize = 2;
/// The path of every request, which path rules allow.
pub(crate) const PATH: &str = "/echo";
const HBONE_PORT: u16 = 15008;
const OUTBOUND_PORT: u16 = 15001;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proxy {
    Culvert,
    Ztunnel,
    /// As an HTTP proxy, with no filter but the router.
    Envoy,
}

impl Proxy {
    fn tool(self) -> Tool {
        match self {
            Self::Culvert => Tool::Culvert,
            Self::Ztunnel => Tool::Ztunnel,
            Self::Envoy => Tool::Envoy,
        }
    }
}

/// What each rule of the server's policy matches on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Principal,
    Path,
    SourceIp,
    JwtIssuer,
}

/// The server's policy: `count` rules of which only the last can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub(crate) rule: Rule,
    pub(crate) count: u16,
    /// False in the twin that a proof expects to refuse the client.
    pub(crate) admits_client: bool,
}

impl Policy {
    /// Admits the client's identity and no other. Every adapter can express this one.
    pub(crate) const CLIENT_ONLY: Self = Self::of(1, Rule::Principal);

    pub(crate) const fn of(count: u16, rule: Rule) -> Self {
        Self {
            rule,
            count,
            admits_client: true,
        }
    }

    /// Such as "1,000 path rules".
    pub(crate) fn description(self) -> String {
        let noun = match self.rule {
            Rule::Principal => "principal rule",
            Rule::Path => "path rule",
            Rule::SourceIp => "source-IP rule",
            Rule::JwtIssuer => "JWT issuer",
        };
        let plural = if self.count == 1 { "" } else { "s" };
        format!("{} {noun}{plural}", count(self.count.into()))
    }

    /// The principal that the last rule names.
    fn principal(self) -> String {
        principal(if self.admits_client {
            "client"
        } else {
            "nobody"
        })
    }
}

/// A proxy on each side, with mutual TLS between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    pub(crate) client: Proxy,
    pub(crate) server: Proxy,
    pub(crate) policy: Policy,
}

/// A data plane with its settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Variant {
    /// Names its files.
    pub(crate) id: &'static str,
    pub(crate) label: String,
    pub(crate) pair: Option<Pair>,
}

impl Variant {
    pub(crate) fn direct() -> Self {
        Self {
            id: "none",
            label: "No proxy".to_owned(),
            pair: None,
        }
    }

    pub(crate) fn new(
        id: &'static str,
        label: impl Into<String>,
        [client, server]: [Proxy; 2],
        policy: Policy,
    ) -> Self {
        Self {
            id,
            label: label.into(),
            pair: Some(Pair {
                client,
                server,
                policy,
            }),
        }
    }

    pub(crate) fn tools(&self) -> Vec<Tool> {
        // Culvert issues every proxy's certificate.
        let of = |pair: &Pair| [pair.client.tool(), pair.server.tool(), Tool::Culvert];
        self.pair.iter().flat_map(of).collect()
    }

    /// Starts the data plane in front of `application`, and waits until it listens.
    pub(crate) fn deploy(&self, site: &Site, application: SocketAddr) -> Result<Deployment> {
        let Some(pair) = self.pair else {
            return Ok(Deployment {
                entry: site.path_to(application)?,
                authorization: None,
                proxies: Vec::new(),
            });
        };
        let route = Route {
            entry: match site.pod(Side::Client) {
                Some(_) => application,
                None => site.address(Side::Client, OUTBOUND_PORT)?,
            },
            tunnel: site.address(Side::Server, HBONE_PORT)?,
            application,
            policy: pair.policy,
        };
        let mut proxies = Vec::new();
        for (side, proxy) in [(Side::Server, pair.server), (Side::Client, pair.client)] {
            proxies.push(match proxy {
                Proxy::Culvert => culvert::start(site, side, &route)?,
                Proxy::Ztunnel => ztunnel::start(site, side, &route)?,
                Proxy::Envoy => envoy::start(site, side, &route)?,
            });
        }
        for proxy in &proxies {
            proxy.process.wait_until_listening(proxy.port)?;
        }
        let token = || site.bench.issuer()?.token(pair.policy);
        let token = (pair.policy.rule == Rule::JwtIssuer).then(token);
        Ok(Deployment {
            entry: route.entry,
            authorization: token.transpose()?.map(|token| format!("Bearer {token}")),
            proxies,
        })
    }
}

/// What an adapter must connect.
struct Route {
    /// Where the load generator connects.
    entry: SocketAddr,
    /// Where the server's proxy takes HBONE.
    tunnel: SocketAddr,
    application: SocketAddr,
    policy: Policy,
}

/// A proxy that an adapter has started.
struct Running {
    side: Side,
    process: Process,
    /// The proxy is ready once it listens here.
    port: u16,
    /// A process that serves the proxy, and is not measured with it.
    helper: Option<Process>,
}

impl Running {
    fn start(
        site: &Site,
        side: Side,
        command: &mut std::process::Command,
        port: u16,
    ) -> Result<Self> {
        Ok(Self {
            side,
            process: site.start(side, &format!("{} proxy", side.name()), command)?,
            port,
            helper: None,
        })
    }
}

/// A variant that is running. Dropping it ends its processes.
pub(crate) struct Deployment {
    /// Where to connect, from the client side, to reach the application.
    pub(crate) entry: SocketAddr,
    /// The `Authorization` header that requests need.
    pub(crate) authorization: Option<String>,
    proxies: Vec<Running>,
}

impl Deployment {
    pub(crate) fn has_proxies(&self) -> bool {
        !self.proxies.is_empty()
    }

    /// Fails if any of its processes has ended.
    pub(crate) fn check(&self) -> Result<()> {
        (self.proxies.iter())
            .flat_map(|proxy| proxy.helper.iter().chain([&proxy.process]))
            .try_for_each(Process::check)
    }

    /// The CPU time that the side's proxy has used.
    pub(crate) fn cpu(&self, side: Side) -> Result<Duration> {
        let on_side = self.proxies.iter().filter(|proxy| proxy.side == side);
        on_side.map(|proxy| proxy.process.cpu()).sum()
    }

    /// The memory of both proxies together.
    pub(crate) fn memory(&self) -> Result<Memory> {
        let each = self.proxies.iter().map(|proxy| proxy.process.memory());
        each.sum()
    }
}

fn principal(service_account: &str) -> String {
    format!("cluster.local/ns/default/sa/{service_account}")
}

fn spiffe_id(side: Side) -> String {
    format!("spiffe://{}", principal(side.name()))
}

fn cert_dir(site: &Site, side: Side) -> Result<PathBuf> {
    site.bench.cert_dir(side.name(), &spiffe_id(side))
}
