//! An image's files, gathered from this machine.

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::shell;

/// A folder that becomes an image's root. Every mode is set outright, so the umask leaves no trace.
pub(crate) struct Rootfs {
    dir: PathBuf,
}

impl Rootfs {
    /// Starts `NAME.rootfs` in `out` afresh.
    pub(crate) fn new(out: &Path, name: &str) -> Result<Self> {
        let dir = path::absolute(out)?.join(format!("{name}.rootfs"));
        let sh = Shell::new()?;
        sh.remove_path(&dir)?;
        sh.create_dir(&dir)?;
        let root = Self { dir };
        root.folder("/", 0o755)?;
        root.folder("/tmp", 0o1777)?;
        root.folder("/run", 0o755)?;
        root.link("/var/run", "../run")?;
        Ok(root)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds a program, and the shared libraries that it needs.
    pub(crate) fn program(&self, from: &Path, to: &str) -> Result<()> {
        self.copy(from, to, 0o755)?;
        self.libraries_of(from)
    }

    /// Drops a program's debugging information. Its symbols stay, for backtraces and profiles.
    pub(crate) fn strip(&self, path: &str) -> Result<()> {
        let (sh, file) = (Shell::new()?, self.place(path)?);
        Ok(cmd!(sh, "strip --strip-debug {file}").quiet().run()?)
    }

    /// Lets `getaddrinfo` use the `hosts` and `resolv.conf` that the runtime mounts.
    pub(super) fn name_resolution(&self) -> Result<()> {
        self.text("/etc/nsswitch.conf", "hosts: files dns\n")?;
        // Before 2.34, glibc loads these at run time, where ldd does not see them.
        for name in ["libnss_files.so.2", "libnss_dns.so.2"] {
            if let Some(library) = system_library(name) {
                self.copy(&library, &library, 0o755)?;
                self.libraries_of(&library)?;
            }
        }
        Ok(())
    }

    /// Adds Mozilla's roots for HTTPS. This machine's own bundle may hold private ones too.
    pub(super) fn trust_roots(&self) -> Result<()> {
        const PUBLIC: &str = "/usr/share/ca-certificates/mozilla";
        let entries = fs::read_dir(PUBLIC).into_iter().flatten();
        let mut files = entries
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            !files.is_empty(),
            "there are no public roots in {PUBLIC} (Debian: ca-certificates; elsewhere, use deploy/images/Containerfile)"
        );
        files.sort();
        let mut bundle = String::new();
        for file in files {
            bundle.extend([fs::read_to_string(file)?.trim_end(), "\n"]);
        }
        self.text("/etc/ssl/certs/ca-certificates.crt", &bundle)
    }

    /// Adds both back ends of iptables, with nftables as the default.
    pub(crate) fn iptables(&self) -> Result<()> {
        for (infix, backend) in [("", "nft"), ("-nft", "nft"), ("-legacy", "legacy")] {
            let name = format!("xtables-{backend}-multi");
            let program = shell::find_program(&name)
                .with_context(|| format!("cannot find `{name}` (Debian: iptables)"))?;
            self.program(&program, &format!("/usr/sbin/{name}"))?;
            for family in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    self.link(&format!("/usr/sbin/{family}{infix}{suffix}"), &name)?;
                }
            }
        }
        let extensions = system_library("xtables").context("cannot find iptables' extensions")?;
        for entry in fs::read_dir(extensions)? {
            let extension = entry?.path();
            self.copy(&extension, &extension, 0o644)?;
        }
        Ok(())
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

    pub(super) fn link(&self, path: &str, target: &str) -> Result<()> {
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

    fn libraries_of(&self, program: &Path) -> Result<()> {
        let sh = Shell::new()?;
        // ldd fails on a static program. An empty environment keeps cargo's library path out.
        let ldd = cmd!(sh, "ldd {program}").env_clear().ignore_status();
        let listing = ldd.ignore_stderr().read()?;
        let libraries = libraries(&listing).with_context(|| program.display().to_string())?;
        libraries
            .iter()
            .try_for_each(|library| self.copy(library, normalise(library), 0o755))
    }
}

/// A file or folder that lies beside the C library.
fn system_library(name: &str) -> Option<PathBuf> {
    [
        &format!("/usr/lib/{ARCH}-linux-gnu"),
        "/usr/lib64",
        "/usr/lib",
    ]
    .iter()
    .map(|dir| Path::new(dir).join(name))
    .find(|path| path.exists())
}

/// The paths in ldd's output.
fn libraries(listing: &str) -> Result<Vec<&Path>> {
    if let Some(line) = listing.lines().find(|line| line.contains("not found")) {
        bail!("a library is missing on this machine: {}", line.trim());
    }
    let paths = listing.lines().filter_map(|line| {
        let (path, _address) = line.rsplit("=> ").next()?.trim().rsplit_once(" (")?;
        path.starts_with('/').then(|| Path::new(path))
    });
    Ok(paths.collect())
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
    fn ldd_names_the_libraries_and_the_loader() {
        let listing = "\tlinux-vdso.so.1 (0x00007ffc)\n\
            \tlibc.so.6 => /my libs/libc.so.6 (0x00007fef)\n\
            \t/lib64/ld-linux-x86-64.so.2 (0x00007fef)\n";
        assert_eq!(
            libraries(listing).unwrap(),
            ["/my libs/libc.so.6", "/lib64/ld-linux-x86-64.so.2"].map(Path::new)
        );
        assert!(libraries("\tstatically linked\n").unwrap().is_empty());
    }

    #[test]
    fn a_missing_library_is_named() {
        let error = libraries("\tlibz.so.1 => not found\n").unwrap_err();
        assert!(error.to_string().contains("libz.so.1"));
    }

    #[test]
    fn a_run_path_stays_inside_the_image() {
        assert_eq!(normalise(Path::new("/a/../../lib/x")), Path::new("/lib/x"));
    }
}
