//! Starting a variant on this machine.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::adapter::{Route, Running};
use super::variant::Tunnel;
use super::{
    HBONE_PORT, NEEDS_A_CLUSTER, OUTBOUND_PORT, Pair, Plane, Proxy, Variant, culvert, egress,
    envoy, node, relay, waypoint, ztunnel,
};
use crate::place::{Side, Testbed};
use crate::process::{Memory, Process};
use crate::tools::Tools;

impl Pair {
    fn start(self, testbed: &Testbed, route: &Route) -> Result<Vec<Running>> {
        if self.node_proxy {
            return Ok(vec![node::start(testbed, self)?]);
        }
        let client = self.client.map(|proxy| (Side::Client, proxy));
        let start = |(side, proxy)| match proxy {
            Proxy::Culvert | Proxy::FirstCulvert => {
                culvert::start(testbed, side, proxy, self, route)
            }
            Proxy::Ztunnel => ztunnel::start(testbed, side, self),
            Proxy::EnvoyHttp | Proxy::EnvoyTcp => envoy::start(testbed, side, proxy, self),
            Proxy::IstioSidecar | Proxy::Linkerd => bail!(NEEDS_A_CLUSTER),
        };
        let sides = [(Side::Server, self.server)].into_iter().chain(client);
        sides.map(start).collect()
    }
}

impl Variant {
    /// Fails, saying what to supply, if this machine lacks something that the variant needs.
    pub(crate) fn check(&self, tools: &Tools) -> Result<()> {
        let is_installed = matches!(
            self.plane,
            Plane::Tunnel(Tunnel::Cni)
                | Plane::Proxies(Pair {
                    server: Proxy::IstioSidecar | Proxy::Linkerd,
                    ..
                })
        );
        ensure!(!is_installed && self.clients == 1, NEEDS_A_CLUSTER);
        tools.find_all(&self.tools())?;
        match self.plane {
            Plane::Egress(egress) if egress.has_sni_proxy() => tools.nginx_stream().map(drop),
            Plane::Tunnel(tunnel) => tunnel.check(),
            _ => Ok(()),
        }
    }

    /// False if the deployed variant is meant to keep HTTP metrics, and has none.
    pub(crate) fn has_counted_requests(&self, testbed: &Testbed) -> Result<bool> {
        match self.plane {
            Plane::Proxies(pair) if pair.http_metrics => culvert::has_counted_requests(testbed),
            _ => Ok(true),
        }
    }

    /// Starts the data plane in front of `application`, and waits until it listens.
    pub(crate) fn deploy(&self, testbed: &Testbed, application: SocketAddr) -> Result<Deployment> {
        let mut deployment = Deployment {
            entry: application,
            url: None,
            authorization: self.plane.authorization(&testbed.bench.issuer)?,
            preamble: Vec::new(),
            proxies: Vec::new(),
            pair: None,
        };
        match self.plane {
            Plane::None => deployment.entry = testbed.path_to(application)?,
            Plane::Tunnel(tunnel) => deployment.proxies = tunnel.start(testbed)?,
            Plane::Relay => deployment.proxies = relay::start(testbed, application)?,
            Plane::Command(commands) => {
                (deployment.proxies, deployment.entry) = commands.start(testbed, application)?;
            }
            Plane::Url(url) => deployment.url = Some(url),
            Plane::Egress(egress) => {
                deployment.proxies = egress.start(testbed, application)?;
                deployment.preamble = egress::client_hello()?;
            }
            Plane::Waypoint(it) => {
                deployment.proxies = vec![it.start(testbed, application.port())?];
                deployment.entry = waypoint::SERVICE.into();
            }
            Plane::Proxies(pair) => {
                if testbed.pod(Side::Client).is_none() {
                    deployment.entry = testbed.address(Side::Client, OUTBOUND_PORT)?;
                }
                let route = Route {
                    entry: deployment.entry,
                    tunnel: testbed.address(Side::Server, HBONE_PORT)?,
                    application,
                };
                deployment.proxies = pair.start(testbed, &route)?;
                deployment.pair = Some(pair);
            }
        }
        for proxy in &deployment.proxies {
            if let Some(port) = proxy.port {
                proxy.process.wait_until_listening(port)?;
            }
        }
        Ok(deployment)
    }
}

/// A variant that is running. Dropping it ends its processes.
pub(crate) struct Deployment {
    /// Where to connect, from the client side, to reach the application.
    pub(crate) entry: SocketAddr,
    /// Takes the place of `entry`, for a variant that was already running.
    pub(crate) url: Option<&'static str>,
    /// The `Authorization` header that requests need.
    pub(crate) authorization: Option<String>,
    /// What a client must send first for its connection to be routed, if it is not to speak TLS itself.
    pub(crate) preamble: Vec<u8>,
    proxies: Vec<Running>,
    pair: Option<Pair>,
}

impl Deployment {
    pub(crate) fn request_head(&self, length: usize) -> String {
        crate::http::request_head(self.entry, self.authorization.as_deref(), length)
    }

    pub(crate) fn has_proxies(&self) -> bool {
        !self.proxies.is_empty()
    }

    /// Replaces one proxy with the same program, and gives the time that it took. The two take turns,
    /// but a ztunnel that is the far end of a Culvert is left running.
    pub(crate) fn upgrade(&mut self, testbed: &Testbed, turn: usize) -> Result<Duration> {
        let (began, Some(pair)) = (Instant::now(), self.pair) else {
            return Ok(Duration::ZERO);
        };
        let culverts = [Some(pair.server), pair.client].map(|it| it == Some(Proxy::Culvert));
        let index = match culverts {
            [true, false] => 0,
            [false, true] => 1,
            _ => turn % self.proxies.len(),
        };
        let Running {
            side,
            process,
            port,
            ..
        } = &mut self.proxies[index];
        if culverts[index] {
            process.upgrade()?;
        } else {
            // In dedicated mode it cannot share its ports, so the next one has to wait.
            process.terminate()?;
            *process = ztunnel::start_again(testbed, *side, pair)?;
        }
        port.map(|port| process.wait_until_listening(port))
            .transpose()?;
        Ok(began.elapsed())
    }

    /// Fails if any of its processes has ended.
    pub(crate) fn check(&self) -> Result<()> {
        (self.proxies.iter())
            .flat_map(|proxy| proxy.helpers.iter().chain([&proxy.process]))
            .try_for_each(Process::check)
    }

    /// The CPU time that the side's proxies have used. A gateway or a node proxy counts with the server.
    pub(crate) fn cpu(&self, side: Side) -> Result<Duration> {
        let on_side = self
            .proxies
            .iter()
            .filter(|proxy| (proxy.side == Side::Client) == (side == Side::Client));
        on_side.map(|proxy| proxy.process.cpu()).sum()
    }

    /// The memory of all its proxies together.
    pub(crate) fn memory(&self) -> Result<Memory> {
        let each = self.proxies.iter().map(|proxy| proxy.process.memory());
        each.sum()
    }
}
