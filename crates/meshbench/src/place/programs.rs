//! Tells apart the versions of a study's programs and files, and notices one that is replaced.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use aws_lc_rs::digest;

use crate::tools::{Input, Tools};

/// The programs and files as they were when the study began.
pub(super) struct Programs<'a> {
    tools: &'a Tools,
    versions: BTreeMap<Input, Vec<FileVersion>>,
}

#[derive(PartialEq)]
struct FileVersion {
    path: PathBuf,
    inode: u64,
    size: u64,
    /// The inode's time, which no copy can preserve.
    changed: (i64, i64),
}

/// Ends the study, whose report has one version for each program.
#[derive(Debug)]
pub(crate) struct Replaced(Input);

impl<'a> Programs<'a> {
    pub(super) fn note(tools: &'a Tools, inputs: impl Iterator<Item = Input>) -> Self {
        let versions = inputs.map(|it| (it, FileVersion::of(tools, it))).collect();
        Self { tools, versions }
    }

    /// Does `work`, and fails if one of the files that it `uses` has changed before or after it.
    pub(super) fn around<T>(&self, uses: &[Input], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let check = || {
            let has_changed = |it: &&Input| FileVersion::of(self.tools, **it) != self.versions[it];
            (uses.iter().find(has_changed)).map_or(Ok(()), |input| Err(Replaced(*input)))
        };
        check()?;
        let outcome = work();
        // A change explains whatever else went wrong.
        check()?;
        outcome
    }
}

impl FileVersion {
    fn of(tools: &Tools, input: Input) -> Vec<Self> {
        let version = |path: PathBuf| {
            let file = path.metadata().ok()?;
            Some(Self {
                path,
                inode: file.ino(),
                size: file.size(),
                changed: (file.ctime(), file.ctime_nsec()),
            })
        };
        let paths = tools.find(input).map_or(Vec::new(), |path| files(&path));
        paths.into_iter().filter_map(version).collect()
    }
}

/// The start of the SHA-256 of a file, or of a folder's files in the order of their names.
pub(super) fn short_digest(path: &Path) -> Result<String> {
    let mut context = digest::Context::new(&digest::SHA256);
    for file in files(path) {
        let bytes = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        context.update(&bytes);
    }
    let start = context.finish().as_ref()[..6].to_vec();
    let digits = String::from_iter(start.iter().map(|byte| format!("{byte:02x}")));
    Ok(format!("SHA-256 {digits}"))
}

/// `path`, or if it is a folder, the files of policies that a proxy would read from it.
fn files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    let files = culvert_yaml::read_path(path, "").unwrap_or_default();
    files.into_iter().map(|file| file.name.into()).collect()
}

impl fmt::Display for Replaced {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.0 {
            Input::Data(_) => "file",
            _ => "program",
        };
        write!(
            formatter,
            "the {kind} {} changed during the study; put the earlier one back, with its date, and give --resume, or start again",
            self.0.name()
        )
    }
}

impl std::error::Error for Replaced {}
