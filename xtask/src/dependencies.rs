//! The list of what a release is made of.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::arch::Arch;
use crate::shell;

/// A line for each crate of others that the programs link, with its version and its licence.
pub(crate) fn crates(arch: Arch, programs: &[&str]) -> Result<String> {
    let (sh, cargo, target) = (shell::workspace()?, shell::cargo(), arch.rust_target());
    // The programs are built together, so each has the features that any of them asks for.
    let flags = [
        "--workspace",
        "--no-dedupe",
        "--locked",
        "--color=never",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}: {l}",
    ];
    let forest = cmd!(sh, "{cargo} tree --quiet --target {target} {flags...}").read();
    let forest = forest.context(
        "cannot list the crates for DEPENDENCIES.txt; without a network, run `cargo fetch` beforehand",
    )?;
    let trees = forest.split("\n\n").filter(|tree| {
        let (package, _) = tree.split_once(' ').unwrap_or_default();
        programs.contains(&package.trim_start_matches("culvert-"))
    });
    let others = (trees.flat_map(str::lines)).filter(|line| !line.starts_with("culvert"));
    Ok(BTreeSet::from_iter(others)
        .into_iter()
        .flat_map(|line| [line, "\n"])
        .collect())
}
