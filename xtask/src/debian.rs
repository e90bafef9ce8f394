//! The release's files as a package for Debian.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use culvert_manual::PROGRAMS;
use xshell::cmd;

use crate::shell;
use crate::sysroot::Sysroot;

pub(crate) const NEEDS: [(&str, &str); 2] = [
    ("dpkg-deb", "Debian: dpkg"),
    ("dpkg-shlibdeps", "Debian: dpkg-dev"),
];

/// Packs `prefix`, which is laid out for /usr/local, to be installed in /usr.
pub(crate) fn pack(prefix: &Path, sysroot: &Sysroot, version: &str, out: &Path) -> Result<PathBuf> {
    let (sh, arch) = (shell::workspace()?, sysroot.arch);
    let staging = sh.create_temp_dir()?;
    let root = staging.path().join("debian/culvert");
    let (usr, control) = (root.join("usr"), sh.create_dir(root.join("DEBIAN"))?);
    cmd!(sh, "cp -r {prefix} {usr}").quiet().run()?;
    cmd!(
        sh,
        "install deploy/debian/postinst deploy/debian/prerm deploy/debian/postrm {control}"
    )
    .quiet()
    .run()?;
    sh.copy_file("LICENSE", usr.join("share/doc/culvert/copyright"))?;
    sh.create_dir(root.join("etc/culvert"))?;
    let unit = usr.join("lib/systemd/system/culvert.service");
    sh.write_file(&unit, sh.read_file(&unit)?.replace("/usr/local/", "/usr/"))?;
    // Debian's zsh looks for a package's completions here.
    let share = usr.join("share");
    fs::rename(
        share.join("zsh/site-functions"),
        share.join("zsh/vendor-completions"),
    )?;

    // dpkg-shlibdeps works only in a source package's folder.
    sh.change_dir(staging.path());
    sh.write_file("debian/control", "Source: culvert\n")?;
    let programs = PROGRAMS.map(|name| usr.join("bin").join(name));
    let search = sysroot.dir().map(|dir| format!("-S{}", dir.display()));
    let shlibdeps = cmd!(sh, "dpkg-shlibdeps -O {search...} {programs...}");
    let libraries = shlibdeps.env("DEB_HOST_ARCH", arch.to_string());
    let libraries = libraries.env("CC", arch.tool("gcc")).read()?;
    let libraries = (libraries.strip_prefix("shlibs:Depends="))
        .with_context(|| format!("dpkg-shlibdeps printed {libraries:?}"))?;
    sh.write_file(
        control.join("control"),
        format!(
            "Package: culvert
Version: {version}
Architecture: {arch}
Maintainer: The Culvert project
Section: net
Priority: optional
Depends: {libraries}, passwd
Description: HBONE mTLS proxy, with a load generator and a benchmark runner
"
        ),
    )?;
    let package = out.join(format!("culvert_{version}_{arch}.deb"));
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(
        sh,
        "dpkg-deb --root-owner-group -Zgzip --build {root} {package}"
    )
    .quiet()
    .ignore_stdout()
    .run()?;
    Ok(package)
}
