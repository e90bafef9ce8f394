//! `cargo xtask lint`: formatting, import cycles, cargo-deny, clippy, the other languages' linters and the Helm chart.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::cycles::Cycles;
use crate::shell;

pub(crate) fn run() -> Result<()> {
    shell::require(&shell::missing_programs(&[
        ("biome", "conda-forge: biome"),
        ("cargo-deny", "conda-forge: cargo-deny"),
        ("git", "Debian: git"),
        ("go", "conda-forge: go-nocgo"),
        ("helm", "conda-forge: kubernetes-helm"),
        ("ruff", "PyPI: ruff"),
        ("shellcheck", "Debian: shellcheck"),
    ]))?;
    let (sh, cargo) = (shell::workspace()?, shell::cargo());
    cmd!(sh, "{cargo} fmt --all --check").run()?;
    Cycles::default().run()?;
    cmd!(sh, "cargo-deny --locked check licenses bans sources").run()?;

    let files = cmd!(sh, "git ls-files -z --cached --others --exclude-standard").read()?;
    let scripts = files
        .split_terminator('\0')
        .filter(|file| is_shell_script(&sh.current_dir().join(file)));
    cmd!(sh, "shellcheck {scripts...}").run()?;
    let ending = |end| Vec::from_iter(files.split('\0').filter(|file| file.ends_with(end)));
    let (python, node, go) = (&ending(".py"), ending(".mjs"), ending(".go"));
    cmd!(sh, "ruff format --check --no-cache {python...}").run()?;
    cmd!(sh, "ruff check --no-cache {python...}").run()?;
    cmd!(
        sh,
        "biome ci --error-on-warnings --indent-style=space --line-width=100 {node...}"
    )
    .run()?;
    let unformatted = cmd!(sh, "gofmt -l {go...}").read()?;
    ensure!(unformatted.is_empty(), "run gofmt -w on {unformatted}");
    for module in ending("/go.mod") {
        let folder = module.trim_end_matches("go.mod");
        cmd!(sh, "go -C {folder} vet ./...")
            .env("CGO_ENABLED", "0")
            .run()?;
    }
    let values =
        "image=culvert,l7Policy.enabled=true,podMonitor.enabled=true,egressGateway.enabled=true";
    cmd!(
        sh,
        "helm lint --strict --quiet deploy/charts/culvert --set {values}"
    )
    .run()?;

    // `--all-targets` leaves out targets with `test = false` or `bench = false`.
    for targets in [
        "--all-targets",
        "--test=e2e",
        "--bench=scale",
        "--bench=soak",
    ] {
        let all = ["--workspace", "--features=culvert-fuzz/libfuzzer"];
        cmd!(sh, "{cargo} clippy {all...} {targets} -- -D warnings").run()?;
    }
    Ok(())
}

fn is_shell_script(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    read.is_ok()
        && (path.extension().is_some_and(|extension| extension == "sh")
            || names_a_shell(&String::from_utf8_lossy(&start)))
}

fn names_a_shell(start: &str) -> bool {
    let shebang = start
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"));
    shebang.is_some_and(|line| {
        line.split([' ', '/'])
            .any(|word| matches!(word, "sh" | "bash" | "dash"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_are_known_by_their_first_line() {
        assert!(names_a_shell("#!/bin/sh\n"));
        assert!(names_a_shell("#!/usr/bin/env bash\nset -e"));
        assert!(!names_a_shell("#!/usr/bin/env python3\n# sh"));
        assert!(!names_a_shell("#![forbid(unsafe_code)]"));
    }
}
