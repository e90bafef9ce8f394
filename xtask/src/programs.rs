//! Building the workspace's programs.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell;

/// Builds the named programs, and returns the folder that cargo put them in.
pub(crate) fn build(profile: &str, names: &[&str]) -> Result<PathBuf> {
    let output = Command::new(shell::cargo())
        .args(["build", "--profile", profile])
        .args(names.iter().map(|name| format!("--bin={name}")))
        .args(["--workspace", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed; see above");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .find_map(|program| program.parent().map(PathBuf::from))
        .context("cargo did not say where it put the programs")
}
