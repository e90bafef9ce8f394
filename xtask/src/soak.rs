//! `cargo xtask soak`: build the proxy, then hand over to its soak.

use std::ffi::OsString;

use anyhow::Result;
use xshell::cmd;

use crate::shell;

/// Soak two node proxies for 30 minutes, and compare the cost of a connection at two scales
#[derive(clap::Args)]
#[command(after_help = "Flags of the soak itself:
      --only <PART>          Run only `cost` or only `endurance`
      --minutes <MINUTES>    The length of the mixed load [default: 30]
      --connections <COUNT>  How many to keep open [default: as many as the descriptor limit allows]

Examples:
  cargo xtask soak
  cargo xtask soak --profile quick --only endurance --minutes 5")]
pub(crate) struct Soak {
    /// The Cargo profile; `quick` is optimised too, and builds sooner
    #[arg(long, env = "CULVERT_PROFILE", default_value = "release")]
    profile: String,
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

impl Soak {
    pub(crate) fn run(self) -> Result<()> {
        let mut missing = shell::missing_programs(&[
            ("ip", "Debian: iproute2"),
            ("iptables", "Debian: iptables"),
        ]);
        if !rustix::process::geteuid().is_root() {
            missing.push("root, to make network namespaces".to_owned());
        }
        shell::require(&missing)?;

        let (sh, cargo, Self { profile, args }) = (shell::workspace()?, shell::cargo(), self);
        Ok(cmd!(
            sh,
            "{cargo} bench --package culvert --bench soak --profile {profile} -- {args...}"
        )
        .run()?)
    }
}
