//! What every adapter is given, and what it returns.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use culvert_netns::cni::Session;

use super::principal;
use crate::place::{Side, Testbed};
use crate::process::Process;

/// What an adapter must connect.
pub(super) struct Route {
    /// Where the load generator connects.
    pub(super) entry: SocketAddr,
    /// Where the server's proxy takes HBONE.
    pub(super) tunnel: SocketAddr,
    pub(super) application: SocketAddr,
}

/// A proxy that an adapter has started.
pub(super) struct Running {
    pub(super) side: Side,
    pub(super) process: Process,
    /// The proxy is ready once it listens here.
    pub(super) port: Option<u16>,
    /// Processes that serve the proxy, and are not measured with it.
    pub(super) helpers: Vec<Process>,
    /// A node proxy's connection to the CNI agent.
    pub(super) _session: Option<Session>,
}

impl Running {
    pub(super) fn start(
        testbed: &Testbed,
        side: Side,
        command: &mut std::process::Command,
        port: u16,
    ) -> Result<Self> {
        command.envs(&testbed.overrides.env);
        let process = testbed.start(side, &format!("{} proxy", side.name()), command)?;
        Ok(Self::of(side, process, Some(port)))
    }

    pub(super) fn of(side: Side, process: Process, port: Option<u16>) -> Self {
        Self {
            side,
            process,
            port,
            helpers: Vec::new(),
            _session: None,
        }
    }
}

pub(crate) fn spiffe_id(side: Side) -> String {
    format!("spiffe://{}", principal(side.name()))
}

pub(crate) fn cert_dir(testbed: &Testbed, side: Side) -> Result<PathBuf> {
    testbed.bench.cert_dir(side.name(), &spiffe_id(side))
}
