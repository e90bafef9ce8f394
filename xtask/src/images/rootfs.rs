//! An image's files, gathered from this machine and from a sysroot.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::arch::Arch;
use crate::dependencies;
use crate::sysroot::Sysroot;

const PUBLIC_ROOTS: &str = "/usr/share/ca-certificates/mozilla";
const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// A folder that becomes an image's root. Every mode is set outright, so the umask leaves no trace.
pub(crate) struct Rootfs {
    dir: PathBuf,
    sysroot: Sysroot,
    /// The files that came from the sysroot, by their names there.
    system_files: RefCell<BTreeSet<PathBuf>>,
}

impl Rootfs {
    /// Starts `NAME.rootfs` in `out` afresh, for this machine's architecture.
    pub(crate) fn new(out: &Path, name: &str) -> Result<Self> {
        Self::with_sysroot(out, name, Sysroot::host()?)
    }

    /// For another architecture, the folder is `NAME.ARCH.rootfs`.
    pub(super) fn with_sysroot(out: &Path, name: &str, sysroot: Sysroot) -> Result<Self> {
        let dir = path::absolute(out)?.join(match sysroot.arch {
            arch if arch.is_host() => format!("{name}.rootfs"),
            arch => format!("{name}.{arch}.rootfs"),
        });
        let sh = Shell::new()?;
        sh.remove_path(&dir)?;
        sh.create_dir(&dir)?;
        let root = Self {
            dir,
            sysroot,
            system_files: RefCell::default(),
        };
        root.folder("/", 0o755)?;
        root.folder("/tmp", 0o1777)?;
        root.folder("/run", 0o755)?;
        root.link("/var/run", "../run")?;
        Ok(root)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn arch(&self) -> Arch {
        self.sysroot.arch
    }

    /// Adds a program, and the shared libraries that it needs.
    pub(crate) fn program(&self, from: &Path, to: &str) -> Result<()> {
        let (found, wanted) = (Arch::of(from)?, self.arch());
        ensure!(
            found == wanted,
            "{} is a program for {found}, and the image is for {wanted}",
            from.display()
        );
        self.copy(from, to, 0o755)?;
        self.libraries_of(from)
    }

    /// The same for one of the system's programs, from the Debian `package`.
    pub(crate) fn system_program(&self, name: &str, package: &str, to: &str) -> Result<()> {
        let program = (self.sysroot.find_program(name))
            .with_context(|| format!("cannot find `{name}` (Debian: {package})"))?;
        self.program(&self.system_file(&program), to)
    }

    /// Drops a program's debugging information. Its symbols stay, for backtraces and profiles.
    pub(crate) fn strip(&self, path: &str) -> Result<()> {
        let (sh, file) = (Shell::new()?, self.place(path)?);
        let strip = self.arch().tool("strip");
        Ok(cmd!(sh, "{strip} --strip-debug {file}").quiet().run()?)
    }

    /// Lets `getaddrinfo` use the `hosts` and `resolv.conf` that the runtime mounts.
    pub(super) fn name_resolution(&self) -> Result<()> {
        self.text("/etc/nsswitch.conf", "hosts: files dns\n")?;
        // Before 2.34, glibc loads these at run time, where ldd does not see them.
        for name in ["libnss_files.so.2", "libnss_dns.so.2"] {
            if let Some(library) = self.sysroot.find_library(name) {
                let file = self.system_file(&library);
                self.copy(&file, &library, 0o755)?;
                self.libraries_of(&file)?;
            }
        }
        Ok(())
    }

    /// Adds Mozilla's roots for HTTPS. This machine's own bundle may hold private ones too.
    pub(super) fn trust_roots(&self) -> Result<()> {
        let entries = fs::read_dir(PUBLIC_ROOTS).into_iter().flatten();
        let mut files = entries
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            !files.is_empty(),
            "there are no public roots in {PUBLIC_ROOTS} (Debian: ca-certificates; elsewhere, use deploy/images/Containerfile)"
        );
        files.sort();
        let mut bundle = String::new();
        for file in files {
            bundle.extend([fs::read_to_string(file)?.trim_end(), "\n"]);
        }
        self.text(ROOTS, &bundle)
    }

    /// Adds both back ends of iptables, with nftables as the default.
    pub(crate) fn iptables(&self) -> Result<()> {
        for (infix, backend) in [("", "nft"), ("-nft", "nft"), ("-legacy", "legacy")] {
            let name = format!("xtables-{backend}-multi");
            self.system_program(&name, "iptables", &format!("/usr/sbin/{name}"))?;
            for family in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    self.link(&format!("/usr/sbin/{family}{infix}{suffix}"), &name)?;
                }
            }
        }
        let extensions = self.sysroot.find_library("xtables");
        let extensions = extensions.context("cannot find iptables' extensions")?;
        for entry in fs::read_dir(self.sysroot.path(&extensions))? {
            let entry = entry?;
            self.copy(&entry.path(), extensions.join(entry.file_name()), 0o644)?;
        }
        Ok(())
    }

    /// Lists the crates in `programs`, and the packages of the system's files that were added so far.
    pub(super) fn list_dependencies(&self, programs: &[&str]) -> Result<()> {
        let mut packages = self.sysroot.packages_of(&self.system_files.borrow())?;
        if self.dir.join(ROOTS.trim_start_matches('/')).exists() {
            // They are this machine's on every architecture.
            packages.extend(Sysroot::host()?.packages_of(&[PUBLIC_ROOTS.into()].into())?);
        }
        let packages = Vec::from_iter(packages).join("\n");
        let crates = dependencies::crates(self.arch(), programs)?;
        self.text(
            "/usr/share/doc/culvert/DEPENDENCIES.txt",
            &format!("# System packages\n{packages}\n\n# Crates\n{crates}"),
        )
    }

    pub(crate) fn copy(&self, from: &Path, to: impl AsRef<Path>, mode: u32) -> Result<()> {
        let file = self.place(to)?;
        fs::copy(from, &file).with_context(|| format!("cannot copy {}", from.display()))?;
        Ok(fs::set_permissions(file, Permissions::from_mode(mode))?)
    }

    pub(crate) fn text(&self, path: &str, text: &str) -> Result<()> {
        let file = self.place(path)?;
        fs::write(&file, text)?;
        Ok(fs::set_permissions(file, Permissions::from_mode(0o644))?)
    }

    pub(crate) fn link(&self, path: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.place(path)?)?)
    }

    pub(super) fn folder(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let folder = self.place(path)?;
        fs::create_dir_all(&folder)?;
        Ok(fs::set_permissions(folder, Permissions::from_mode(mode))?)
    }

    /// Where `path` lies on this machine. Makes the folders above it.
    fn place(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let place = self.dir.join(path.strip_prefix("/")?);
        if let Some(parent) = path.parent()
            && !place.parent().is_some_and(Path::is_dir)
        {
            self.folder(parent, 0o755)?;
        }
        Ok(place)
    }

    /// Notes that the image takes this file of the sysroot, and returns where it lies on this machine.
    fn system_file(&self, file: &Path) -> PathBuf {
        self.system_files.borrow_mut().insert(file.to_owned());
        self.sysroot.path(file)
    }

    fn libraries_of(&self, program: &Path) -> Result<()> {
        (self.sysroot.libraries_of(program)?.iter()).try_for_each(|library| {
            self.copy(&self.system_file(library), normalise(library), 0o755)
        })
    }
}

/// Resolves `..` by name alone, so that no run path leads out of the image.
fn normalise(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            path::Component::ParentDir => drop(plain.pop()),
            _ => plain.push(part),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_path_stays_inside_the_image() {
        assert_eq!(normalise(Path::new("/a/../../lib/x")), Path::new("/lib/x"));
    }
}
