//! Where an architecture's C library and network tools come from: this machine, or Debian's packages.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use xshell::{Shell, TempDir, cmd};

use crate::arch::Arch;
use crate::shell;

/// These, and what they depend on, hold every file that an image takes.
const PACKAGES: [&str; 4] = ["iproute2", "iptables", "libgcc-s1", "wireguard-tools"];

#[derive(Clone)]
pub(crate) struct Sysroot {
    pub(crate) arch: Arch,
    /// `None` for this machine's own files.
    unpacked: Option<Rc<TempDir>>,
}

impl Sysroot {
    pub(crate) fn host() -> Result<Self> {
        Self::new(Arch::host()?)
    }

    /// For another architecture, this downloads packages from the machine's apt sources. It installs nothing.
    pub(crate) fn new(arch: Arch) -> Result<Self> {
        if arch.is_host() {
            let unpacked = None;
            return Ok(Self { arch, unpacked });
        }
        shell::require(&shell::missing_programs(&[
            ("apt-get", "another architecture is packed only on Debian"),
            (&arch.tool("strip"), &arch.package("binutils")),
            (&qemu(arch), "Debian: qemu-user-static"),
        ]))?;
        let sh = Shell::new()?;
        let (downloads, root) = (sh.create_temp_dir()?, sh.create_temp_dir()?);
        let packages = download(arch, downloads.path())
            .with_context(|| format!("cannot download Debian's packages for {arch}"))?;
        unpack(&packages, root.path())?;
        let unpacked = Some(Rc::new(root));
        Ok(Self { arch, unpacked })
    }

    /// Where one of its files lies on this machine.
    pub(crate) fn path(&self, file: &Path) -> PathBuf {
        match &self.unpacked {
            Some(root) => root.path().join(file.strip_prefix("/").unwrap_or(file)),
            None => file.to_owned(),
        }
    }

    pub(crate) fn find_program(&self, name: &str) -> Option<PathBuf> {
        match self.unpacked {
            Some(_) => self.find(&["/usr/bin", "/usr/sbin"], name),
            None => shell::find_program(name),
        }
    }

    /// A file or folder that lies beside the C library.
    pub(crate) fn find_library(&self, name: &str) -> Option<PathBuf> {
        let multiarch = format!("/usr/lib/{}-linux-gnu", self.arch.machine());
        self.find(&[&multiarch, "/usr/lib64", "/usr/lib"], name)
    }

    fn find(&self, folders: &[&str], name: &str) -> Option<PathBuf> {
        let mut files = folders.iter().map(|dir| Path::new(dir).join(name));
        files.find(|file| self.path(file).exists())
    }

    /// Its folder, unless it is this machine's own.
    pub(crate) fn dir(&self) -> Option<&Path> {
        self.unpacked.as_deref().map(TempDir::path)
    }

    /// The words to put before one of this architecture's programs.
    pub(crate) fn emulator(&self) -> Vec<OsString> {
        let Some(root) = &self.unpacked else {
            return Vec::new();
        };
        let qemu = shell::find_program(&qemu(self.arch)).unwrap_or_default();
        vec![qemu.into(), "-L".into(), root.path().into()]
    }

    /// The shared libraries that `program` needs, and their loader.
    pub(crate) fn libraries_of(&self, program: &Path) -> Result<Vec<PathBuf>> {
        let (sh, emulator) = (Shell::new()?, self.emulator());
        let loader = Path::new(self.arch.loader());
        let file = self.path(loader);
        let ldd = match emulator.split_first() {
            Some((qemu, flags)) => cmd!(
                sh,
                "{qemu} {flags...} -E LD_TRACE_LOADED_OBJECTS=1 -0 {loader} {file} {program}"
            ),
            // ldd fails on a static program, such as one in Go.
            None => cmd!(sh, "ldd {program}").ignore_status().ignore_stderr(),
        };
        // An empty environment keeps cargo's library path out.
        let listing = ldd.env_clear().read()?;
        libraries(&listing).with_context(|| program.display().to_string())
    }

    /// The name and version of the Debian package that each of its `files` is from, or else the file's name.
    pub(crate) fn packages_of(&self, files: &BTreeSet<PathBuf>) -> Result<BTreeSet<String>> {
        let (sh, database) = (Shell::new()?, self.path(Path::new("/var/lib/dpkg")));
        let query = || cmd!(sh, "dpkg-query --admindir {database}").ignore_stderr();
        let owner = |file: &PathBuf| {
            // Where /usr is merged, dpkg may know a file under either name.
            let short = (file.strip_prefix("/usr").or(file.strip_prefix("/"))).ok()?;
            let names = ["/", "/usr"].map(|top| Path::new(top).join(short));
            let found = query().arg("--search").args(names).ignore_status();
            let found = found.read().ok()?;
            let mut lines = found.lines().filter(|it| !it.starts_with("diversion"));
            let (package, _) = lines.next()?.split_once(": ")?;
            let format = "--showformat=${Package} ${Version}";
            query().args(["--show", format, package]).read().ok()
        };
        let describe = |file| owner(file).unwrap_or_else(|| file.display().to_string());
        Ok(files.iter().map(describe).collect())
    }
}

fn qemu(arch: Arch) -> String {
    format!("qemu-{}-static", arch.machine())
}

/// With a state of its own in `dir`, so that apt needs no root and takes nothing for installed.
fn download(arch: Arch, dir: &Path) -> Result<Vec<PathBuf>> {
    let (sh, state) = (Shell::new()?, dir.display());
    sh.change_dir(dir);
    sh.write_file("status", "")?;
    for folder in ["lists/partial", "archives/partial"] {
        sh.create_dir(folder)?;
    }
    let options = [
        format!("APT::Architecture={arch}"),
        format!("APT::Architectures={arch}"),
        format!("Dir::State={state}"),
        format!("Dir::State::status={state}/status"),
        format!("Dir::Cache={state}"),
        "Debug::NoLocking=true".to_owned(),
    ];
    let options = &options.map(|it| format!("--option={it}"));
    let apt = || cmd!(sh, "apt-get -qq {options...}").quiet();
    apt().args(["update", "--error-on=any"]).run()?;
    let install = ["install", "--download-only", "--no-install-recommends"];
    apt().args(install).args(PACKAGES).run()?;
    let mut files = sh.read_dir("archives")?;
    files.retain(|file| file.extension().is_some_and(|it| it == "deb"));
    Ok(files)
}

/// Runs none of the packages' scripts. It leaves as much of dpkg's files as dpkg-query and dpkg-shlibdeps need.
fn unpack(packages: &[PathBuf], root: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(root);
    for folder in ["bin", "lib", "lib64", "sbin"] {
        symlink(sh.create_dir(format!("usr/{folder}"))?, root.join(folder))?;
    }
    let (mut status, mut symbols) = (String::new(), Vec::new());
    for package in packages {
        let files = cmd!(sh, "dpkg-deb --fsys-tarfile {package}").output()?;
        let extract = cmd!(
            sh,
            "tar --extract --verbose --keep-directory-symlink --no-same-owner"
        );
        let listing = extract.stdin(files.stdout).read()?;
        let listing = listing.lines().filter_map(|line| line.strip_prefix('.'));
        let listing = listing.filter(|line| !line.ends_with('/'));
        let name = cmd!(sh, "dpkg-deb --field {package} Package").read()?;
        sh.write_file(
            format!("var/lib/dpkg/info/{name}.list"),
            String::from_iter(listing.flat_map(|line| [line, "\n"])),
        )?;
        let fields = ["Package", "Version", "Architecture", "Maintainer"];
        status += &cmd!(sh, "dpkg-deb --field {package} {fields...}").read()?;
        status += "\nDescription: unpacked\nStatus: install ok installed\n\n";
        // Only a library has this file.
        let exported = cmd!(sh, "dpkg-deb --info {package} symbols").ignore_status();
        symbols.extend(exported.output()?.stdout);
    }
    sh.write_file("DEBIAN/symbols", symbols)?;
    sh.write_file("var/lib/dpkg/status", status)?;

    // An absolute link would lead to this machine's file of that name.
    let links = cmd!(sh, "find usr -type l -lname '/*'").read()?;
    for link in links.lines().map(|link| root.join(link)) {
        let target = root.join(fs::read_link(&link)?.strip_prefix("/")?);
        fs::remove_file(&link)?;
        symlink(target, link)?;
    }
    Ok(())
}

/// The paths in ldd's output.
fn libraries(listing: &str) -> Result<Vec<PathBuf>> {
    if let Some(line) = listing.lines().find(|line| line.contains("not found")) {
        bail!("a library is missing: {}", line.trim());
    }
    let paths = listing.lines().filter_map(|line| {
        let (path, _address) = line.rsplit("=> ").next()?.trim().rsplit_once(" (")?;
        path.starts_with('/').then(|| path.into())
    });
    Ok(paths.collect())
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
}
