//! The processor architectures that can be packed.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// By the names that OCI and Debian give them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub(crate) fn host() -> Result<Self> {
        match std::env::consts::ARCH {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" => Ok(Self::Arm64),
            other => bail!("packing works on x86_64 and aarch64, not on {other}"),
        }
    }

    /// From the program's ELF header.
    pub(crate) fn of(program: &Path) -> Result<Self> {
        let mut header = [0; 20];
        let read = File::open(program).and_then(|mut file| file.read_exact(&mut header));
        read.with_context(|| format!("cannot read {}", program.display()))?;
        match header {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Ok(Self::Amd64),
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Ok(Self::Arm64),
            _ => bail!(
                "{} is not a Linux program for amd64 or arm64",
                program.display()
            ),
        }
    }

    pub(crate) fn is_host(self) -> bool {
        self.machine() == std::env::consts::ARCH
    }

    /// As `uname -m` prints it.
    pub(crate) fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub(crate) fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// glibc's dynamic linker.
    pub(crate) fn loader(self) -> &'static str {
        match self {
            Self::Amd64 => "/lib64/ld-linux-x86-64.so.2",
            Self::Arm64 => "/lib/ld-linux-aarch64.so.1",
        }
    }

    /// The name of gcc, or of one of binutils, that works on this architecture's files.
    pub(crate) fn tool(self, name: &str) -> String {
        match self.is_host() {
            true => name.to_owned(),
            false => format!("{}-linux-gnu-{name}", self.machine()),
        }
    }

    /// Where to get that tool.
    pub(crate) fn package(self, name: &str) -> String {
        match self.is_host() {
            true => format!("Debian: {name}"),
            false => format!("Debian: {name}-{}-linux-gnu", self.machine()).replace('_', "-"),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_known_by_its_header() {
        let own = std::env::current_exe().unwrap();
        assert_eq!(Arch::of(&own).unwrap(), Arch::host().unwrap());
        let error = Arch::of(Path::new("Cargo.toml")).unwrap_err();
        assert!(error.to_string().contains("Cargo.toml is not a Linux"));
    }
}
