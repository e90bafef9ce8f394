//! The shell that tasks run in, and the programs that they need.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::Shell;

/// A shell at the top of the checkout.
pub(crate) fn workspace() -> Result<Shell> {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
    let shell = Shell::new()?;
    shell.change_dir(Path::new(&xtask).join(".."));
    Ok(shell)
}

/// The cargo that started us.
pub(crate) fn cargo() -> PathBuf {
    env::var_os("CARGO").map_or_else(|| "cargo".into(), PathBuf::from)
}

/// The first file called `name` on `PATH`, or in the folders that only root's `PATH` has.
pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}

/// Describes each of `programs`, given with where to get it, that is not installed.
pub(crate) fn missing_programs(programs: &[(&str, &str)]) -> Vec<String> {
    programs
        .iter()
        .filter(|(name, _)| find_program(name).is_none())
        .map(|(name, source)| format!("`{name}` on PATH ({source})"))
        .collect()
}

/// Fails unless `missing` is empty, naming everything at once.
pub(crate) fn require(missing: &[String]) -> Result<()> {
    if !missing.is_empty() {
        bail!("this task needs:\n  {}", missing.join("\n  "));
    }
    Ok(())
}
