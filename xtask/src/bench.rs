//! `cargo xtask bench`: build the three programs, then hand over to meshbench.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

/// Build culvert, loadgen and meshbench, then run `meshbench run quick`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cargo xtask bench
  cargo xtask bench --out results
  cargo xtask bench --profile quick run efficiency --ztunnel ./ztunnel")]
pub(crate) struct Bench {
    /// The Cargo profile; `quick` is optimised too, and builds sooner
    #[arg(long, env = "CULVERT_PROFILE", default_value = "release")]
    profile: String,
    /// A meshbench command line, or only flags to add to `run quick`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

impl Bench {
    pub(crate) fn run(self) -> Result<()> {
        let programs = ["culvert", "loadgen", "meshbench"];
        let meshbench = crate::programs::build(&self.profile, &programs)?.join("meshbench");
        // Replacing this process leaves signals and the exit status to meshbench.
        let error = Command::new(&meshbench).args(arguments(self.args)).exec();
        Err(error).with_context(|| format!("cannot run {}", meshbench.display()))
    }
}

fn arguments(given: Vec<OsString>) -> Vec<OsString> {
    match given.first() {
        Some(first) if !first.as_encoded_bytes().starts_with(b"-") => given,
        _ => [vec!["run".into(), "quick".into()], given].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_alone_go_to_the_quick_study() {
        let words = |line: &str| line.split_whitespace().map(OsString::from).collect();
        for (given, expected) in [
            ("", "run quick"),
            ("--out x", "run quick --out x"),
            ("run efficiency --out x", "run efficiency --out x"),
        ] {
            assert_eq!(arguments(words(given)), words(expected));
        }
    }
}
