//! Finds the resource files under a path.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::file::{too_large, unreadable};
use crate::{Diagnostic, Diagnostics, File, MAX_BYTES, Severity};

const MAX_ENTRIES: usize = 100_000;
/// A swap is one rename, so a second reading nearly always sees a settled folder.
const READ_ATTEMPTS: usize = 3;

/// Reads a file, or the `.yaml`, `.yml` and `.json` files in and below a folder, in name order.
///
/// Entries whose names start with a dot are skipped, which covers editors' files and the `..data`
/// machinery of a Kubernetes ConfigMap. A file that several links lead to is read once. A folder
/// with no such file is an error, and `if_empty` is the advice given for it.
pub fn read_path(path: &Path, if_empty: &str) -> Result<Vec<File>, Diagnostics> {
    if !path.is_dir() {
        return Ok(vec![File::read(path)?]);
    }
    for _ in 0..READ_ATTEMPTS {
        let version = fs::read_link(path.join("..data")).ok();
        let mut walk = Walk::default();
        // The kubelet adds the link for a new key only after the swap, so its version is read.
        let root = version
            .as_ref()
            .map_or_else(|| path.into(), |v| path.join(v));
        let result = walk.folder(&root, path);
        if version == fs::read_link(path.join("..data")).ok() {
            result?;
            if walk.files.is_empty() {
                let message = "the folder holds no .yaml, .yml or .json file";
                return Err(error(path, message, if_empty));
            }
            return Ok(walk.files);
        }
    }
    Err(error(path, "kept changing while it was read", "try again"))
}

#[derive(Default)]
struct Walk {
    files: Vec<File>,
    seen: HashSet<PathBuf>,
    entries: usize,
    bytes: usize,
}

impl Walk {
    /// Reads `folder`, naming its files as if they were under `shown`.
    fn folder(&mut self, folder: &Path, shown: &Path) -> Result<(), Diagnostics> {
        if !self.first_visit(folder, shown)? {
            return Ok(());
        }
        let mut names = Vec::new();
        for entry in fs::read_dir(folder).map_err(|e| unreadable(shown, &e))? {
            names.push(entry.map_err(|e| unreadable(shown, &e))?.file_name());
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                let message = format!("more than the limit of {MAX_ENTRIES} folder entries");
                return Err(error(
                    shown,
                    &message,
                    "name a folder that holds only policies",
                ));
            }
        }
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort();
        for name in names {
            let (path, shown) = (folder.join(&name), shown.join(&name));
            // A broken link may have led to a folder of policies.
            let kind = fs::metadata(&path).map_err(|e| unreadable(&shown, &e))?;
            if kind.is_dir() {
                self.folder(&path, &shown)?;
            } else if has_resource_extension(&path) && self.first_visit(&path, &shown)? {
                self.file(&path, &shown)?;
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, shown: &Path) -> Result<(), Diagnostics> {
        // Opening a pipe would block until someone writes to it.
        if !path.is_file() {
            return Err(error(
                shown,
                "not a regular file",
                "move it out of the folder",
            ));
        }
        let file = File::new(shown.display().to_string(), File::read(path)?.bytes);
        self.bytes += file.bytes.len();
        if self.bytes > MAX_BYTES {
            return Err(too_large(&format!(
                "{} with the files before it",
                file.name
            )));
        }
        self.files.push(file);
        Ok(())
    }

    fn first_visit(&mut self, path: &Path, shown: &Path) -> Result<bool, Diagnostics> {
        let real = fs::canonicalize(path).map_err(|e| unreadable(shown, &e))?;
        Ok(self.seen.insert(real))
    }
}

/// Whether a file of this name is read from a folder.
pub fn has_resource_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["yaml", "yml", "json"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}

fn error(path: &Path, message: &str, help: &str) -> Diagnostics {
    Diagnostic::new(Severity::Error, &path.display().to_string(), message)
        .help(help)
        .into()
}
