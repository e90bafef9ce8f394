//! Starting a study's own command in a testbed.

use std::net::SocketAddr;

use anyhow::Result;

use super::{Side, Testbed};
use crate::command_line::{CommandLine, fill};
use crate::process::Process;

impl Testbed<'_> {
    /// Starts `line` on `side`, where it is to `listen`, with these further `values` for placeholders.
    pub(crate) fn start_command(
        &self,
        line: &'static CommandLine,
        (side, name): (Side, &str),
        listen: SocketAddr,
        mut values: Vec<(&str, String)>,
    ) -> Result<Process> {
        values.extend([
            ("listen", listen.to_string()),
            ("listenPort", listen.port().to_string()),
            ("dir", line.dir.display().to_string()),
        ]);
        if let Some(config) = &line.config {
            let file = format!("{}.conf", name.replace(' ', "-"));
            let path = self.configure(&file, &fill(config, &values))?;
            values.push(("config", path.display().to_string()));
        }
        let mut command = self.bench.tools.command(line.input())?;
        command.args(line.arguments.iter().map(|it| fill(it, &values)));
        command.envs(line.env.iter().map(|(name, it)| (name, fill(it, &values))));
        Process::with_descendants(|| self.start(side, name, &mut command))
    }
}
