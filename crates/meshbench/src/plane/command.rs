//! Any proxy that a study file gives as a command.

use std::net::SocketAddr;

use anyhow::Result;

use super::adapter::{Running, cert_dir};
use super::{Commands, INBOUND_PORT, OUTBOUND_PORT};
use crate::command_line::CommandLine;
use crate::place::{Side, Testbed};

impl Commands {
    /// Also gives the address that leads through them.
    pub(super) fn start(
        &'static self,
        testbed: &Testbed,
        application: SocketAddr,
    ) -> Result<(Vec<Running>, SocketAddr)> {
        let start = |command: &'static CommandLine, side: Side, port, backend: SocketAddr| {
            let listen = testbed.address(side, port)?;
            let values = vec![
                ("backend", backend.to_string()),
                ("backendPort", backend.port().to_string()),
                ("certs", cert_dir(testbed, side)?.display().to_string()),
            ];
            let name = format!("{} proxy", side.name());
            let process = testbed.start_command(command, (side, &name), listen, values)?;
            process.wait_until_listening(listen.port())?;
            anyhow::Ok((Running::of(side, process, None), listen))
        };
        let (server, listen) = start(&self.server, Side::Server, INBOUND_PORT, application)?;
        let next_hop = testbed.path_to(listen)?;
        let Some(client) = &self.client else {
            return Ok((vec![server], next_hop));
        };
        let (client, entry) = start(client, Side::Client, OUTBOUND_PORT, next_hop)?;
        Ok((vec![server, client], entry))
    }
}
