//! Starting the waypoint, and the proxies at its two sides.

use anyhow::Result;
use culvert_netns::PACKET_MARK;

use super::{Waypoint, culvert, envoy, mesh};
use crate::place::{Side, Testbed};
use crate::plane::adapter::Running;
use crate::plane::{HBONE_PORT, OUTBOUND_PORT, Proxy};

impl Waypoint {
    /// Starts it for an application that listens on `port`. Only the waypoint is measured.
    pub(in crate::plane) fn start(self, testbed: &Testbed, port: u16) -> Result<Running> {
        let mut waypoint = match self.proxy {
            Proxy::Culvert => culvert::start(testbed, self, port)?,
            _ => envoy::start(testbed, self, port)?,
        };
        for (side, listener) in [(Side::Server, HBONE_PORT), (Side::Client, OUTBOUND_PORT)] {
            testbed.namespace(side)?.capture()?;
            let mut command = mesh::command(testbed, side, port)?;
            command.env("PACKET_MARK", PACKET_MARK.to_string());
            let process = Running::start(testbed, side, &mut command, listener)?.process;
            process.wait_until_listening(listener)?;
            waypoint.helpers.push(process);
        }
        Ok(waypoint)
    }
}
