//! Writing a command's outputs without destroying anything.

mod atomic;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use culvert_results::{ParseError, RunResult};

use self::atomic::links;
pub(crate) use self::atomic::{check_writable, is_file, is_replaced, write, write_new};
use crate::cli::Fatal;

/// Where a flag sends its output.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    pub(crate) flag: &'static str,
    /// `-` is standard output.
    pub(crate) path: &'a Path,
    pub(crate) content: Content,
}

/// What is written, which decides the results that it may replace.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Content {
    /// The result of a new run replaces any.
    Run,
    /// A merge replaces an earlier merge.
    Merge,
    /// A report, an export or a log replaces none.
    Other,
}

impl Destination<'_> {
    /// As in `-html pod-*.json`, where the output's name was forgotten.
    fn destroys_result(&self) -> bool {
        if self.content == Content::Run || self.path == "-" || !self.path.is_file() {
            return false;
        }
        match RunResult::read(self.path).map_err(|error| error.problem) {
            Ok(old) => self.content == Content::Other || old.parts.is_empty(),
            Err(problem) => matches!(problem, ParseError::Version(_) | ParseError::Counts(_)),
        }
    }
}

/// Refuses outputs that would destroy one of `inputs`, each other or a saved result.
pub(crate) fn check(outputs: &[Destination], inputs: &[PathBuf]) -> Result<(), Fatal> {
    for (index, output) in outputs.iter().enumerate() {
        let Some(file) = identity(output.path) else {
            continue;
        };
        let is_same = |other: &Path| identity(other).as_ref() == Some(&file);
        let (flag, path) = (output.flag, output.path.display());
        let problem = if inputs.iter().any(|input| is_same(input)) {
            format!("{path} is also an input; write to another file")
        } else if let Some(other) = outputs[..index].iter().find(|other| is_same(other.path)) {
            format!(
                "{} and {flag} both name {path}; give each its own file",
                other.flag
            )
        } else if output.destroys_result() {
            format!(
                "{flag} would overwrite the result in {path}; put the output's name after {flag}, or remove that file"
            )
        } else {
            continue;
        };
        return Err(Fatal::flag(problem));
    }
    Ok(())
}

/// What all the paths to one file have in common.
#[derive(PartialEq)]
enum Identity {
    /// A device and an inode.
    File(u64, u64),
    /// Those of a directory, and a name that it does not hold yet.
    New(u64, u64, OsString),
    /// `-`, unless that leads to a file.
    Stdout,
}

/// `None` for a device or a pipe, where one write does not undo another, and for a path that
/// cannot be written.
fn identity(path: &Path) -> Option<Identity> {
    if path == "-" {
        let file = identity("/dev/stdout".as_ref());
        return file.or(Some(Identity::Stdout));
    }
    if let Ok(file) = fs::metadata(path) {
        return file
            .is_file()
            .then(|| Identity::File(file.dev(), file.ino()));
    }
    // A write through a dangling link creates the link's target.
    let path = links(path).last()?;
    let directory = fs::metadata(path.parent()?).ok()?;
    Some(Identity::New(
        directory.dev(),
        directory.ino(),
        path.file_name()?.into(),
    ))
}
