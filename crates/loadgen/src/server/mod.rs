//! The servers.

/// The servers' flags.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Servers")]
pub(crate) struct ServerFlags {}
