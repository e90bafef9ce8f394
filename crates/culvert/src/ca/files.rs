//! Writing keys and certificates without exposing or losing any.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

pub(super) struct NewFile<'a> {
    name: &'static str,
    text: &'a str,
    mode: u32,
}

impl<'a> NewFile<'a> {
    pub(super) fn secret(name: &'static str, text: &'a str) -> Self {
        Self {
            name,
            text,
            mode: 0o600,
        }
    }

    pub(super) fn public(name: &'static str, text: &'a str) -> Self {
        Self {
            name,
            text,
            mode: 0o644,
        }
    }

    /// Writes the text under a temporary name, which only the owner can ever have opened.
    fn stage(&self, dir: &Path) -> std::io::Result<NamedTempFile> {
        let mut file = NamedTempFile::new_in(dir)?;
        file.write_all(self.text.as_bytes())?;
        file.as_file()
            .set_permissions(Permissions::from_mode(self.mode))?;
        Ok(file)
    }
}

/// Writes `files` into `dir`. All are written in full before the first takes its name, so a full
/// disk replaces nothing and a running proxy never reads half a file.
pub(super) fn write_all(dir: &Path, files: &[NewFile<'_>], replace: bool) -> Result<()> {
    fs::create_dir_all(dir)
        .with_context(|| format!("cannot create the folder {}", dir.display()))?;
    let mut staged = Vec::new();
    for file in files {
        let path = dir.join(file.name);
        if !replace && path.symlink_metadata().is_ok() {
            bail!(
                "{} already exists; choose another folder, or replace it with --force",
                path.display()
            );
        }
        let temporary = file
            .stage(dir)
            .with_context(|| format!("cannot write {}", path.display()))?;
        staged.push((temporary, path));
    }
    for (temporary, path) in staged {
        let renamed = if replace {
            temporary.persist(&path)
        } else {
            temporary.persist_noclobber(&path)
        };
        renamed
            .map_err(|failed| failed.error)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
