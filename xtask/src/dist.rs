//! `cargo xtask dist`: the release archive.

use std::collections::BTreeSet;
use std::env::consts::{ARCH, OS};
use std::path::PathBuf;

use anyhow::Result;
use culvert_manual::{PROGRAMS, Page, write_share};
use xshell::cmd;

use crate::{debian, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The pages, and what they link to.
const MANUAL: [&str; 7] = [
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
    "docs",
    "deploy",
    "crates/meshbench/studies",
    "crates/meshbench/src/cluster/objects",
];

/// Pack the three programs with their man pages, shell completions, systemd unit and manual
#[derive(clap::Args)]
#[command(after_help = "Example:
  cargo xtask dist --out dist
  tar -xzf dist/culvert-*.tar.gz --strip-components 1 -C ~/.local")]
pub(crate) struct Dist {
    /// Where to write the archive and its checksum [default: dist, beside the built programs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The Cargo profile
    #[arg(long, env = "CULVERT_PROFILE", default_value = "release")]
    profile: String,
    /// Pack the programs in this folder, and build nothing
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// Also write a package for Debian
    #[arg(long)]
    deb: bool,
}

impl Dist {
    pub(crate) fn run(self) -> Result<()> {
        shell::require(&shell::missing_programs(&[
            ("strip", "Debian: binutils"),
            ("tar", "Debian: tar"),
        ]))?;
        if self.deb {
            shell::require(&shell::missing_programs(&debian::NEEDS))?;
        }
        let built = match self.bin_dir {
            Some(folder) => std::path::absolute(folder)?,
            None => crate::programs::build(&self.profile, &PROGRAMS)?,
        };
        let out = std::path::absolute(self.out.unwrap_or_else(|| built.join("dist")))?;

        // The layout of /usr/local and ~/.local, so that unpacking it there installs it.
        let (sh, name) = (
            shell::workspace()?,
            format!("culvert-{VERSION}-{ARCH}-{OS}"),
        );
        let staging = sh.create_temp_dir()?;
        let (parent, root) = (staging.path(), staging.path().join(&name));
        let (bin, docs) = (
            sh.create_dir(root.join("bin"))?,
            sh.create_dir(root.join("share/doc/culvert"))?,
        );
        for program in PROGRAMS {
            let (from, to) = (built.join(program), bin.join(program));
            // Symbols stay, for backtraces and profiles.
            cmd!(sh, "strip --strip-debug -o {to} {from}")
                .quiet()
                .run()?;
            write_share(&Page::read(&to)?, VERSION, &root.join("share"))?;
        }
        let units = sh.create_dir(root.join("lib/systemd/system"))?;
        sh.copy_file("deploy/systemd/culvert.service", units)?;
        cmd!(sh, "cp -r --parents {MANUAL...} {docs}")
            .quiet()
            .run()?;
        sh.write_file(docs.join("DEPENDENCIES.txt"), dependencies()?)?;

        sh.change_dir(sh.create_dir(&out)?);
        let archive = format!("{name}.tar.gz");
        cmd!(sh, "tar --create --gzip --file {archive} --sort=name --owner=0 --group=0 --mode=go=rX --directory {parent} {name}").quiet().run()?;
        let checksum = cmd!(sh, "sha256sum {archive}").quiet().read()?;
        sh.write_file(format!("{archive}.sha256"), checksum + "\n")?;
        println!("{}", out.join(archive).display());
        if self.deb {
            println!("{}", debian::pack(&root, VERSION, &out)?.display());
        }
        Ok(())
    }
}

/// A line for each crate of others that the programs link, with its version and its licence.
fn dependencies() -> Result<String> {
    let (sh, cargo) = (shell::workspace()?, shell::cargo());
    let packages =
        ["culvert", "culvert-loadgen", "culvert-meshbench"].map(|it| format!("--package={it}"));
    let flags = [
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}: {l}",
    ];
    let tree = cmd!(sh, "{cargo} tree {packages...} {flags...}")
        .quiet()
        .read()?;
    let lines = tree.lines().map(|line| line.trim_end_matches(" (*)"));
    let others = lines.filter(|line| !line.is_empty() && !line.starts_with("culvert"));
    Ok(BTreeSet::from_iter(others)
        .into_iter()
        .flat_map(|line| [line, "\n"])
        .collect())
}
