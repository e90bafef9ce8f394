//! Starting the sidecar and the gateway.

use std::net::SocketAddr;

use anyhow::Result;

use super::{Egress, EgressMode, culvert, envoy};
use crate::place::Testbed;
use crate::plane::Proxy;
use crate::plane::adapter::Running;

impl Egress {
    pub(in crate::plane) fn start(
        self,
        testbed: &Testbed,
        host: SocketAddr,
    ) -> Result<Vec<Running>> {
        let proxies = match self.proxy {
            Proxy::Culvert => culvert::start(testbed, self, host)?,
            _ => envoy::start(testbed, self, host)?,
        };
        if self.mode == EgressMode::Bypass {
            let exclude = format!("--wait -t nat -I OUTPUT -d {} -j RETURN", host.ip());
            (testbed.namespace(crate::place::Side::Client)?).run("iptables", &exclude)?;
        }
        Ok(proxies)
    }
}
