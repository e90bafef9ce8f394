//! Building the workspace's programs, or taking them from a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::arch::Arch;
use crate::shell;
use crate::sysroot::Sysroot;

/// Where the programs to run on this machine come from.
#[derive(clap::Args)]
pub(crate) struct Programs {
    /// The Cargo profile to build with
    #[arg(long, env = "CULVERT_PROFILE", default_value = "release")]
    profile: String,
    /// Build nothing, and take our programs from this folder
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

impl Programs {
    /// The folder that holds these programs.
    pub(crate) fn folder(&self, names: &[&str]) -> Result<PathBuf> {
        match &self.bin_dir {
            Some(dir) => Ok(path::absolute(dir)?),
            None => build(&self.profile, names),
        }
    }
}

/// Where the programs to pack come from, for one architecture or for several.
#[derive(clap::Args)]
pub(crate) struct Builds {
    /// The Cargo profile to build with
    #[arg(long, env = "CULVERT_PROFILE", default_value = "release")]
    profile: String,
    /// The architectures to build for [default: this machine's]
    #[arg(long, value_delimiter = ',', conflicts_with = "bin_dir")]
    arch: Vec<Arch>,
    /// Build nothing, and pack the programs in this folder. Repeat it for another architecture
    #[arg(long, value_name = "DIR")]
    bin_dir: Vec<PathBuf>,
}

/// Our programs for one architecture, and the system that they run on.
pub(crate) struct Build {
    pub(crate) bin: PathBuf,
    pub(crate) sysroot: Sysroot,
}

impl Build {
    pub(crate) fn host(bin: &Path) -> Result<Self> {
        Ok(Self {
            bin: bin.to_owned(),
            sysroot: Sysroot::host()?,
        })
    }
}

impl Builds {
    /// In the same order, whatever that of the flags.
    pub(crate) fn get(&self, names: &[&str]) -> Result<Vec<Build>> {
        let mut given = BTreeMap::new();
        for dir in &self.bin_dir {
            let arch = Arch::of(&dir.join(names[0]))?;
            for name in names {
                let found = Arch::of(&dir.join(name))?;
                ensure!(
                    found == arch,
                    "in {}, {name} is a program for {found}, and {} for {arch}",
                    dir.display(),
                    names[0]
                );
            }
            if given.insert(arch, path::absolute(dir)?).is_some() {
                bail!("two of the folders given with --bin-dir hold programs for {arch}");
            }
        }
        let mut wanted = BTreeSet::from_iter(self.arch.iter().chain(given.keys()).copied());
        if wanted.is_empty() {
            wanted.insert(Arch::host()?);
        }
        // Before any build, which is slow.
        let sysroots = (wanted.into_iter().map(Sysroot::new)).collect::<Result<Vec<_>>>()?;
        let complete = |sysroot: Sysroot| {
            let bin = match given.remove(&sysroot.arch) {
                Some(dir) => dir,
                None => build_for(sysroot.arch, &self.profile, names)?,
            };
            Ok(Build { bin, sysroot })
        };
        sysroots.into_iter().map(complete).collect()
    }
}

/// Builds the named programs, and returns the folder that cargo put them in.
pub(crate) fn build(profile: &str, names: &[&str]) -> Result<PathBuf> {
    run(Command::new(shell::cargo()).arg("build"), profile, names)
}

fn build_for(arch: Arch, profile: &str, names: &[&str]) -> Result<PathBuf> {
    if arch.is_host() {
        return build(profile, names);
    }
    let (mut cargo, target) = (Command::new(shell::cargo()), arch.rust_target());
    let linker = format!("CARGO_TARGET_{target}_LINKER").replace('-', "_");
    let (linker, gcc) = (linker.to_uppercase(), arch.tool("gcc"));
    if env::var_os(&linker).is_none() {
        let source = format!("{} and libc6-dev-{arch}-cross", arch.package("gcc"));
        shell::require(&shell::missing_programs(&[(&gcc, &source)]))?;
        cargo.env(linker, gcc);
    }
    run(cargo.args(["build", "--target", &target]), profile, names)
}

fn run(cargo: &mut Command, profile: &str, names: &[&str]) -> Result<PathBuf> {
    let output = cargo
        .args(["--profile", profile])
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
