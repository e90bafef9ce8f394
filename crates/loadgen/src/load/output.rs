//! Where a result goes. Each place is tried before the run, and written after it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use culvert_results::RunResult;

use super::Plan;
use crate::cli::{self, Fatal};
use crate::destination::{self, Content, Destination};
use crate::log;
use crate::tools::Format;

/// The files that `-json`, `-a`, `-html` and the export flags ask for.
pub(crate) struct Outputs(Vec<Output>);

struct Output {
    flag: &'static str,
    /// `None` is JSON.
    format: Option<Format>,
    /// `-` is standard output.
    path: PathBuf,
    has_checkpoint: AtomicBool,
}

const AUTO_SAVE: &str = "-data-dir";

impl Outputs {
    pub(crate) fn check(plan: &Plan) -> Result<Self, Fatal> {
        let flags = &plan.flags.output;
        let json = match &*flags.json {
            "" if !flags.auto_save => None,
            "" => Some((
                AUTO_SAVE,
                Path::new(&flags.data_dir).join(format!("{}.json", plan.id())),
            )),
            path => Some(("-json", path.into())),
        };
        let json = json.map(|(flag, path)| (None, flag, path));
        let others = Format::requested(&plan.flags)
            .map(|(format, flag, path)| (Some(format), flag, path.into()));
        let all = json.into_iter().chain(others);
        let outputs = Vec::from_iter(all.map(|(format, flag, path)| Output {
            flag,
            format,
            path,
            has_checkpoint: AtomicBool::new(false),
        }));
        let access_log = (!flags.access_log_file.is_empty()).then(|| Destination {
            flag: "-access-log-file",
            path: flags.access_log_file.as_ref(),
            content: Content::Other,
        });
        let destinations = outputs.iter().map(Output::destination).chain(access_log);
        destination::check(&Vec::from_iter(destinations), &crate::input::paths())?;
        for output in outputs
            .iter()
            .filter(|output| output.path != Path::new("-"))
        {
            destination::check_writable(&output.path).map_err(|error| output.unwritable(&error))?;
        }
        Ok(Self(outputs))
    }

    /// The first that is a file, which is the JSON if that is one.
    fn for_checkpoints(&self) -> Option<&Output> {
        (self.0.iter()).find(|it| it.path != Path::new("-") && destination::is_file(&it.path))
    }

    pub(super) fn takes_checkpoints(&self) -> bool {
        self.for_checkpoints().is_some()
    }

    /// Saves the `result` so far.
    pub(super) fn checkpoint(&self, result: &RunResult) -> io::Result<()> {
        let output = self.for_checkpoints().ok_or(ErrorKind::NotFound)?;
        destination::write(&output.checkpoint_path(), output.render(result))?;
        output.has_checkpoint.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Writes all that can be written. Under `-a` the result's `ID` may change.
    pub(crate) fn write(mut self, result: &mut RunResult) -> Result<(), Fatal> {
        fail_with(self.write_each(result).0)
    }

    /// As [`Self::write`]. If that fails and leaves the result in no JSON file, it is kept
    /// elsewhere, so that the run need not be repeated.
    pub(super) fn write_or_rescue(mut self, result: &mut RunResult) -> Result<(), Fatal> {
        let (mut problems, is_saved) = self.write_each(result);
        if !problems.is_empty() && !is_saved {
            problems.push(rescue(result));
        }
        fail_with(problems)
    }

    /// Returns what went wrong, and whether the JSON was written.
    fn write_each(&mut self, result: &mut RunResult) -> (Vec<String>, bool) {
        let (mut problems, mut is_saved) = (Vec::new(), false);
        for output in &mut self.0 {
            match output.write(result) {
                Ok(()) => is_saved |= output.format.is_none(),
                Err(fatal) => problems.extend([fatal.message].into_iter().chain(output.stale())),
            }
        }
        (problems, is_saved)
    }

    /// For a run that gave no result: a sentence for each file that could be taken for its output.
    pub(super) fn stale(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(Output::stale)
    }
}

fn fail_with(problems: Vec<String>) -> Result<(), Fatal> {
    match problems.is_empty() {
        true => Ok(()),
        false => Err(Fatal::new(2, problems.join("\n"))),
    }
}

/// Puts `result` in the temporary directory, or else on standard output, and says which.
fn rescue(result: &RunResult) -> String {
    let json = result.to_json();
    let saved = tempfile::Builder::new()
        .prefix("loadgen-")
        .suffix(".json")
        .tempfile()
        .and_then(|file| {
            destination::write(file.path(), &json)?;
            Ok(file.keep()?.1)
        });
    match saved {
        Ok(path) => format!("The result was saved in {} instead.", path.display()),
        Err(_) if cli::print(&json).is_ok() => "The result is on standard output instead.".into(),
        Err(error) => format!("The result could not be saved in a temporary file either: {error}"),
    }
}

impl Output {
    fn destination(&self) -> Destination<'_> {
        Destination {
            flag: self.flag,
            path: &self.path,
            content: self.format.map_or(Content::Run, |_| Content::Other),
        }
    }

    /// Callers of the REST API take a result in the data directory for the end of its run.
    fn checkpoint_path(&self) -> PathBuf {
        match self.flag {
            AUTO_SAVE => self.path.with_added_extension("partial"),
            _ => self.path.clone(),
        }
    }

    fn render(&self, result: &RunResult) -> String {
        match self.format {
            Some(format) => format.render(std::slice::from_ref(result)),
            None => result.to_json(),
        }
    }

    fn write(&mut self, result: &mut RunResult) -> Result<(), Fatal> {
        let (mut content, checkpoint) = (self.render(result), self.checkpoint_path());
        let place = if self.flag == AUTO_SAVE {
            write_unique(&mut self.path, &mut content, result)
                .map_err(|error| self.unwritable(&error))?;
            if *self.has_checkpoint.get_mut() {
                let _ = std::fs::remove_file(checkpoint);
            }
            self.path.strip_prefix("./").unwrap_or(&self.path)
        } else if self.path == Path::new("-") {
            cli::print(&content)?;
            Path::new("stdout")
        } else {
            destination::write(&self.path, &content).map_err(|error| self.unwritable(&error))?;
            &self.path
        };
        let (length, place) = (content.len(), place.display());
        log::plain(&match self.format {
            None => format!("Successfully wrote {length} bytes of Json data to {place}\n"),
            Some(_) => format!("Wrote {} to {place}\n", self.flag),
        });
        Ok(())
    }

    fn stale(&self) -> Option<String> {
        if self.has_checkpoint.load(Ordering::Relaxed) {
            return Some(format!(
                "{} has only a part of this run.",
                self.checkpoint_path().display()
            ));
        }
        let is_stale = self.flag != AUTO_SAVE
            && self.path != Path::new("-")
            && destination::is_replaced(&self.path);
        is_stale.then(|| {
            format!(
                "{} is unchanged, and is not from this run.",
                self.path.display()
            )
        })
    }

    fn unwritable(&self, error: &io::Error) -> Fatal {
        let (path, flag) = (self.path.display(), self.flag);
        Fatal::new(2, format!("cannot write {path}: {error}; check {flag}"))
    }
}

/// Two runs with the same labels can start within one second. The second gets `_2` in its `ID`.
fn write_unique(path: &mut PathBuf, json: &mut String, result: &mut RunResult) -> io::Result<()> {
    let (stem, mut number) = (result.id.clone(), 1);
    loop {
        match destination::write_new(path, &*json) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                number += 1;
                result.id = format!("{stem}_{number}");
                path.set_file_name(format!("{}.json", result.id));
                *json = result.to_json();
            }
            outcome => return outcome,
        }
    }
}
