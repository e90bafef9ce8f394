//! The list of what a release is made of.

use std::collections::BTreeSet;

use anyhow::Result;
use xshell::cmd;

use crate::arch::Arch;
use crate::shell;

/// A line for each crate of others that the programs link, with its version and its licence.
pub(crate) fn crates(arch: Arch, programs: &[&str]) -> Result<String> {
    let (sh, cargo, target) = (shell::workspace()?, shell::cargo(), arch.rust_target());
    let packages = programs.iter().map(|name| match *name {
        "culvert" => "--package=culvert".to_owned(),
        other => format!("--package=culvert-{other}"),
    });
    let flags = [
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}: {l}",
    ];
    let tree = cmd!(
        sh,
        "{cargo} tree --quiet --target {target} {packages...} {flags...}"
    );
    let tree = tree.read()?;
    let lines = tree.lines().map(|line| line.trim_end_matches(" (*)"));
    let others = lines.filter(|line| !line.is_empty() && !line.starts_with("culvert"));
    Ok(BTreeSet::from_iter(others)
        .into_iter()
        .flat_map(|line| [line, "\n"])
        .collect())
}
