//! A plain TCP relay on each side, under a sidecar's capture: the cost of two hops with no mesh.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;

use anyhow::Result;

use super::adapter::Running;
use super::{WORKERS, envoy};
use crate::place::{Side, Testbed};
use crate::tools::Tool;

pub(super) fn start(testbed: &Testbed, application: SocketAddr) -> Result<Vec<Running>> {
    let start = |side| {
        let port = envoy::capture(testbed, side)?;
        let mut command = testbed.bench.tools.command(Tool::Loadgen)?;
        command.gid(envoy::GROUP);
        command.args(["proxies", "-P", &format!("{port} {application}")]);
        command.args(["-gomaxprocs", &WORKERS.to_string()]);
        Running::start(testbed, side, &mut command, port)
    };
    [Side::Server, Side::Client]
        .into_iter()
        .map(start)
        .collect()
}
