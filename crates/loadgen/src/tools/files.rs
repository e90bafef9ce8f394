//! The files that the tools read and write.

use std::path::{Path, PathBuf};
use std::{fs, io};

use culvert_results::{ReadError, RunResult};

use crate::cli::{self, Fatal};
use crate::destination::{self, Content, Destination};

/// Results, and the file that each came from.
#[derive(Default)]
pub(super) struct Inputs {
    pub(super) paths: Vec<PathBuf>,
    pub(super) results: Vec<RunResult>,
    /// What is wrong with each file of a directory that was left out.
    pub(super) left_out: Vec<String>,
}

/// What to do about a file in a directory that is not a result.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BadFile {
    /// For a merge or a median, which would be wrong without it.
    Refuse,
    LeaveOut,
}

impl Inputs {
    /// Reads at least one result. A directory stands for its `.json` files, in order of name.
    pub(super) fn read(args: &[String], bad_file: BadFile) -> Result<Self, Fatal> {
        if args.is_empty() {
            return Err(Fatal::usage("give result files, or directories of them"));
        }
        let mut inputs = Self::default();
        for path in args.iter().map(Path::new) {
            if !path.is_dir() {
                inputs.add(path).map_err(|error| Fatal::new(1, error))?;
                continue;
            }
            let problem = |reason: String| Fatal::new(1, format!("{}: {reason}", path.display()));
            let found = result_files(path)
                .map_err(|error| problem(format!("cannot list the directory: {error}")))?;
            if found.is_empty() {
                return Err(problem(
                    "no .json files here; save results with `load -a -data-dir`".into(),
                ));
            }
            let mut errors = Vec::from_iter(found.iter().filter_map(|path| inputs.add(path).err()));
            if errors.len() == found.len() || (bad_file == BadFile::Refuse && !errors.is_empty()) {
                return Err(Fatal::new(1, errors.remove(0)));
            }
            for error in errors {
                log!(Error, "Leaving out {error}");
                let name = error.path.file_name().unwrap_or_default().display();
                inputs
                    .left_out
                    .push(format!("{name} is not a result that loadgen can read."));
            }
        }
        Ok(inputs)
    }

    fn add(&mut self, path: &Path) -> Result<(), ReadError> {
        self.results.push(RunResult::read(path)?);
        self.paths.push(path.to_owned());
        Ok(())
    }
}

/// The `.json` files in `directory` that are not hidden, in order of name.
pub(crate) fn result_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.as_encoded_bytes();
        if name.ends_with(b".json") && !name.starts_with(b".") && entry.path().is_file() {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// A flag, its path, and the text that goes there.
pub(super) type Output<'a> = (&'static str, &'a str, String);

/// Writes each text to its path, unless that would destroy something.
pub(super) fn write(outputs: &[Output], inputs: &[PathBuf]) -> Result<(), Fatal> {
    let destinations = outputs.iter().map(|(flag, path, _)| Destination {
        flag,
        path: Path::new(path),
        content: match *flag {
            "-json" => Content::Merge,
            _ => Content::Other,
        },
    });
    destination::check(&Vec::from_iter(destinations), inputs)?;
    for (_, path, text) in outputs {
        match *path {
            "-" => cli::print(text)?,
            _ => destination::write(path.as_ref(), text)
                .map_err(|error| Fatal::new(2, format!("cannot write {path}: {error}")))?,
        }
    }
    Ok(())
}
