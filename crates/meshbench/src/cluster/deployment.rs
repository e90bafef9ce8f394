//! A variant's running pods.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};

use super::error;
use super::kubectl::Kubectl;
use super::pods::Pod;
use super::usage::Container;
use crate::place::Side;
use crate::plane::{HBONE_PORT, INBOUND_PORT, OUTBOUND_PORT, Plane, Proxy};

pub(super) struct Deployment {
    pub(super) namespace: String,
    pub(super) clients: Vec<Pod>,
    pub(super) server: Pod,
    /// Where the wire is watched, and the address whose route leads over it.
    pub(super) tap: (Pod, String),
    /// What the clients dial.
    pub(super) entry: Ipv4Addr,
    pub(super) authorization: Option<String>,
    pub(super) proxies: Vec<ProxyContainer>,
}

pub(super) struct ProxyContainer {
    pub(super) container: Container,
    /// `None` for a node proxy that serves both.
    pub(super) side: Option<Side>,
    pub(super) image: String,
}

impl Deployment {
    /// Fails if a pod has gone, or one of its containers has ended.
    pub(super) fn check(&self, kubectl: &Kubectl) -> Result<()> {
        let all = kubectl.list(&["pods", "--namespace", &self.namespace])?;
        if let Some(crash) = all.iter().find_map(error::crash) {
            bail!(crash);
        }
        for pod in self.clients.iter().chain([&self.server]) {
            if !all.iter().any(|it| it["metadata"]["name"] == pod.name) {
                bail!("the pod {} has been deleted", pod.name);
            }
        }
        Ok(())
    }
}

/// The port, in the side's pod, on which its proxy takes traffic.
pub(super) fn proxy_port(plane: Plane, side: Side) -> Option<u16> {
    let Plane::Proxies(pair) = plane else {
        return None;
    };
    Some(match (pair.server, side) {
        (Proxy::Linkerd, Side::Client) => 4140,
        (Proxy::Linkerd, _) => 4143,
        (_, Side::Client) => pair.client.map(|_| OUTBOUND_PORT)?,
        (Proxy::Culvert | Proxy::Ztunnel, _) if pair.mtls => HBONE_PORT,
        _ => INBOUND_PORT,
    })
}
