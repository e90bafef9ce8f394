//! The files and variables that loadgen's flags name, on their way from this machine to the pods.
//!
//! They travel on the agent's standard input, so the API server stores and logs none of them.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// Each pod gets its own copy, through the API server.
const MAX_BYTES: usize = 256 << 20;

/// Paths are as on this machine, without their first slash.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Bundle {
    /// In base64.
    files: BTreeMap<PathBuf, String>,
    working_directory: PathBuf,
    variables: BTreeMap<String, String>,
}

impl Bundle {
    /// Reads what `flags` name, and rewrites their paths so that they hold in a pod.
    pub(super) fn gather(flags: &mut [String], variables: &[String]) -> Result<Self> {
        let mut bundle = Self {
            working_directory: key(".".as_ref())?,
            ..Self::default()
        };
        for name in variables {
            let value = env::var(name).with_context(|| format!("--env {name}"))?;
            bundle.variables.insert(name.clone(), value);
        }
        for flag in [
            "targets",
            "data",
            "payload-file",
            "protoset",
            "proto",
            "import-paths",
            "H",
        ] {
            for (word, start) in values(flags, flag) {
                let value = &flags[word][start..];
                let paths = match (flag, value.strip_prefix('@')) {
                    ("H", Some(path)) => format!("@{}", bundle.add(flag, path)?),
                    ("H", None) => continue,
                    // It may be a file of the image.
                    ("payload-file", _) if !Path::new(value).is_file() => continue,
                    ("import-paths", _) => {
                        let each = value.split(',').map(|path| bundle.add(flag, path));
                        each.collect::<Result<Vec<_>>>()?.join(",")
                    }
                    _ => bundle.add(flag, value)?,
                };
                flags[word].replace_range(start.., &paths);
            }
        }
        Ok(bundle)
    }

    /// Adds what `flag` needs, and returns its path for a pod.
    fn add(&mut self, flag: &str, given: &str) -> Result<String> {
        let path = Path::new(given);
        match flag {
            "import-paths" => self.add_protos(path)?,
            // It may be in one of the import paths.
            "proto" if !path.is_file() => {}
            "proto" => self.add_protos(&path.with_file_name("."))?,
            _ => {
                let bytes = self.add_file(path).with_context(|| format!("-{flag}"))?;
                let text = encoding_rs::UTF_8.decode(&bytes).0;
                let bodies = text
                    .split(['\r', '\n'])
                    .filter_map(|it| it.trim().strip_prefix('@'));
                for body in bodies
                    .filter(|_| flag == "targets")
                    .map(|it| Path::new(it.trim()))
                {
                    ensure!(
                        body.is_relative(),
                        "{given}: a pod has no {}; give a relative path",
                        body.display()
                    );
                    self.add_file(&if body.exists() {
                        body.into()
                    } else {
                        path.with_file_name(body)
                    })?;
                }
            }
        }
        if path
            .components()
            .all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
        {
            return Ok(given.to_owned());
        }
        let to_root = "../".repeat(self.working_directory.components().count());
        Ok(format!("{to_root}{}", key(path)?.display()))
    }

    fn add_protos(&mut self, folder: &Path) -> Result<()> {
        for entry in
            fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?
        {
            let entry = entry?;
            let path = entry.path();
            if entry.file_type()?.is_dir()
                && !entry.file_name().as_encoded_bytes().starts_with(b".")
            {
                self.add_protos(&path)?;
            } else if path.extension().is_some_and(|it| it == "proto") && path.is_file() {
                self.add_file(&path)?;
            }
        }
        Ok(())
    }

    /// Returns its bytes, or nothing if it was there already.
    fn add_file(&mut self, path: &Path) -> Result<Vec<u8>> {
        let key = key(path)?;
        if self.files.contains_key(&key) {
            return Ok(Vec::new());
        }
        let unreadable = || format!("cannot read {}", path.display());
        let held: usize = self.files.values().map(|text| text.len() / 4 * 3).sum();
        ensure!(
            held as u64 + fs::metadata(path).with_context(unreadable)?.len() <= MAX_BYTES as u64,
            "with {}, the files for the pods take over 256 MiB",
            path.display()
        );
        let bytes = fs::read(path).with_context(unreadable)?;
        self.files.insert(key, STANDARD.encode(&bytes));
        Ok(bytes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.variables.is_empty()
    }

    /// In a pod: writes the files to a directory, which must outlive `loadgen`.
    pub(super) fn unpack(self, loadgen: &mut Command) -> Result<TempDir> {
        let root = TempDir::new().context("cannot make a directory for the files")?;
        for (path, text) in self.files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, STANDARD.decode(text)?)?;
        }
        let directory = root.path().join(self.working_directory);
        fs::create_dir_all(&directory)?;
        loadgen.current_dir(directory).envs(self.variables);
        Ok(root)
    }
}

/// The path from the root, with no `..`.
fn key(path: &Path) -> Result<PathBuf> {
    let mut key = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        match component {
            Component::Normal(name) => key.push(name),
            Component::ParentDir => drop(key.pop()),
            _ => {}
        }
    }
    Ok(key)
}

/// Where each value of `-name` is among loadgen's flags: its word, and its start in that.
pub(super) fn values(flags: &[String], name: &str) -> Vec<(usize, usize)> {
    let place = |(at, word): (usize, &String)| match word
        .strip_prefix('-')?
        .trim_start_matches('-')
        .strip_prefix(name)?
    {
        "" => (at + 1 < flags.len()).then_some((at + 1, 0)),
        rest => Some((at, word.len() - rest.strip_prefix('=')?.len())),
    };
    flags.iter().enumerate().filter_map(place).collect()
}
