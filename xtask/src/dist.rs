//! `cargo xtask dist`: the release archive.

use std::env::consts::{ARCH, OS};
use std::path::PathBuf;

use anyhow::Result;
use culvert_manual::{PROGRAMS, Page, write_share};
use xshell::cmd;

use crate::shell;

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
}

impl Dist {
    pub(crate) fn run(self) -> Result<()> {
        shell::require(&shell::missing_programs(&[
            ("strip", "Debian: binutils"),
            ("tar", "Debian: tar"),
        ]))?;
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

        sh.change_dir(sh.create_dir(&out)?);
        let archive = format!("{name}.tar.gz");
        cmd!(sh, "tar --create --gzip --file {archive} --sort=name --owner=0 --group=0 --mode=go=rX --directory {parent} {name}").quiet().run()?;
        let checksum = cmd!(sh, "sha256sum {archive}").quiet().read()?;
        sh.write_file(format!("{archive}.sha256"), checksum + "\n")?;
        println!("{}", out.join(archive).display());
        Ok(())
    }
}
