//! `cargo xtask dist`: the release archive.

use std::path::{Path, PathBuf};

use anyhow::Result;
use culvert_manual::{PROGRAMS, Page, write_share};
use xshell::cmd;

use crate::programs::{Build, Builds};
use crate::{debian, dependencies, shell};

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
#[command(after_help = "Examples:
  cargo xtask dist --arch amd64,arm64 --deb
  cargo xtask dist --out dist
  tar -xzf dist/culvert-*.tar.gz --strip-components 1 -C ~/.local")]
pub(crate) struct Dist {
    /// Where to write the archive and its checksum [default: dist, beside the built programs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    builds: Builds,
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
        let builds = self.builds.get(&PROGRAMS)?;
        let own = builds.iter().find(|build| build.sysroot.arch.is_host());
        let beside = own.unwrap_or(&builds[0]).bin.join("dist");
        let out = std::path::absolute(self.out.as_deref().unwrap_or(&beside))?;
        builds.iter().try_for_each(|build| self.pack(build, &out))
    }

    fn pack(
        &self,
        Build {
            bin: built,
            sysroot,
        }: &Build,
        out: &Path,
    ) -> Result<()> {
        let (sh, arch) = (shell::workspace()?, sysroot.arch);
        // The layout of /usr/local and ~/.local, so that unpacking it there installs it.
        let name = format!("culvert-{VERSION}-{}-linux", arch.machine());
        let staging = sh.create_temp_dir()?;
        let (parent, root) = (staging.path(), staging.path().join(&name));
        let (bin, docs) = (
            sh.create_dir(root.join("bin"))?,
            sh.create_dir(root.join("share/doc/culvert"))?,
        );
        for program in PROGRAMS {
            let (from, to) = (built.join(program), bin.join(program));
            let strip = arch.tool("strip");
            // Symbols stay, for backtraces and profiles.
            cmd!(sh, "{strip} --strip-debug -o {to} {from}")
                .quiet()
                .run()?;
            let page = Page::read(&sysroot.emulator(), &to)?;
            write_share(&page, VERSION, &root.join("share"))?;
        }
        let units = sh.create_dir(root.join("lib/systemd/system"))?;
        sh.copy_file("deploy/systemd/culvert.service", units)?;
        cmd!(sh, "cp -r --parents {MANUAL...} {docs}")
            .quiet()
            .run()?;
        let crates = dependencies::crates(arch, &PROGRAMS)?;
        sh.write_file(docs.join("DEPENDENCIES.txt"), crates)?;

        sh.change_dir(sh.create_dir(out)?);
        let archive = format!("{name}.tar.gz");
        cmd!(sh, "tar --create --gzip --file {archive} --sort=name --owner=0 --group=0 --mode=go=rX --directory {parent} {name}").quiet().run()?;
        let checksum = cmd!(sh, "sha256sum {archive}").quiet().read()?;
        sh.write_file(format!("{archive}.sha256"), checksum + "\n")?;
        println!("{}", out.join(archive).display());
        if self.deb {
            println!("{}", debian::pack(&root, sysroot, VERSION, out)?.display());
        }
        Ok(())
    }
}
