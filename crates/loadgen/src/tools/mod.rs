//! Commands that work on result files.

/// The flags of the commands that work on result files.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Result files")]
pub(crate) struct ToolFlags {}
