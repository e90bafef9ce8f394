//! What every image of our own programs holds.

use std::path::Path;

use anyhow::Result;

use super::{Image, Rootfs};
use crate::programs::Build;
use crate::shell;

/// For each build, the image's files: `programs`, whatever `add` adds, the licence and the list of dependencies.
pub(super) fn roots(
    image: &Image,
    programs: &[&str],
    builds: &[Build],
    out: &Path,
    add: impl Fn(&Rootfs) -> Result<()>,
) -> Result<Vec<Rootfs>> {
    let license = shell::workspace()?.current_dir().join("LICENSE");
    let gather = |build: &Build| {
        let root = Rootfs::with_sysroot(out, image.name, build.sysroot.clone())?;
        for name in programs {
            let path = format!("/usr/local/bin/{name}");
            root.program(&build.bin.join(name), &path)?;
            root.strip(&path)?;
        }
        add(&root)?;
        root.copy(&license, "/usr/share/doc/culvert/LICENSE", 0o644)?;
        root.list_dependencies(programs)?;
        Ok(root)
    };
    builds.iter().map(gather).collect()
}
