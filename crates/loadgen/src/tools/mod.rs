//! Commands that work on result files, and `nc`.

mod nc;

pub(crate) use self::nc::nc;

/// The flags of the commands that work on result files.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Result files")]
pub(crate) struct ToolFlags {
    /// Send the rest of the input even after the peer has closed its side
    #[arg(long, help_heading = "nc")]
    nc_dont_stop_on_eof: bool,
}
