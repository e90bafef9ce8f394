//! The folder that a study writes.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub(crate) const REPORT: &str = "report.html";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const MARKDOWN: &str = "report.md";
pub(crate) const CSV: &str = "figures.csv";
pub(crate) const STATE: &str = "state.json";
/// Not `study.yaml`, which is what users call their own.
pub(crate) const STUDY: &str = "study-as-run.yaml";
/// Of `meshbench load`.
pub(crate) const MERGED: &str = "result.json";
const RUNS: &str = "runs";
const CONFIG: &str = "config";
const LOGS: &str = "logs";
const PREVIOUS: &str = "previous";
/// Says that the entries above are meshbench's, and is locked while a study writes them.
const MARKER: &str = ".meshbench";

/// An output folder, held for one study.
pub(crate) struct Output {
    dir: PathBuf,
    _lock: File,
    /// Where the results of an earlier study in the same folder went.
    pub(crate) previous: Option<PathBuf>,
}

impl Output {
    /// Makes `dir` ready. Earlier results in it are moved aside, and nothing is overwritten.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        Self::prepare(dir)
            .with_context(|| format!("cannot use {} (choose another --out)", dir.display()))
    }

    /// Takes up a folder that an earlier study wrote, as it is.
    pub(crate) fn reopen(dir: &Path) -> Result<Self> {
        let reopen = || {
            ensure!(
                dir.join(MARKER).exists(),
                "meshbench has written no study there"
            );
            Ok(Self {
                dir: path::absolute(dir)?,
                _lock: lock(dir)?,
                previous: None,
            })
        };
        reopen().with_context(|| format!("cannot use {}", dir.display()))
    }

    fn prepare(dir: &Path) -> Result<Self> {
        let dir = path::absolute(dir)?;
        fs::create_dir_all(&dir)?;
        let is_ours = dir.join(MARKER).exists();
        let present = [
            REPORT, SUMMARY, MARKDOWN, CSV, STATE, STUDY, MERGED, RUNS, CONFIG, LOGS,
        ]
        .into_iter()
        .filter(|name| dir.join(name).symlink_metadata().is_ok());
        if let Some(name) = present.clone().next().filter(|_| !is_ours) {
            bail!("it holds `{name}`, which meshbench did not write");
        }
        let lock = lock(&dir)?;
        let mut previous = None;
        for name in present {
            let aside = previous.get_or_insert_with(|| unused(&dir.join(PREVIOUS)));
            fs::create_dir_all(&aside)?;
            fs::rename(dir.join(name), aside.join(name))?;
        }
        fs::create_dir(dir.join(RUNS))?;
        Ok(Self {
            dir,
            _lock: lock,
            previous,
        })
    }

    pub(crate) fn config_dir(&self, variant: &str) -> Result<PathBuf> {
        self.subfolder(CONFIG, variant)
    }

    pub(crate) fn log_dir(&self, variant: &str) -> Result<PathBuf> {
        self.subfolder(LOGS, variant)
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.dir.join(file)
    }

    /// Writes `file` whole or not at all, even if the machine loses power.
    pub(crate) fn save(&self, file: impl AsRef<Path>, text: &str) -> Result<PathBuf> {
        let (partial, path) = (self.dir.join(".meshbench-partial"), self.dir.join(file));
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::create(&partial)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&partial, &path)
        };
        // A partly written file would keep a full disk full.
        (write().inspect_err(|_| drop(fs::remove_file(&partial))))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Makes a folder for runs that are to be taken again, and copies their figures to it.
    pub(crate) fn keep_state(&self) -> Result<PathBuf> {
        let aside = unused(&self.path(PREVIOUS));
        let state = fs::create_dir_all(aside.join(RUNS))
            .and_then(|()| fs::read_to_string(self.path(STATE)))
            .with_context(|| format!("cannot write {}", aside.display()))?;
        self.save(aside.join(STATE), &state)?;
        Ok(aside)
    }

    /// Moves a run's `file`, unless it is lost, to a folder from [`Self::keep_state`].
    pub(crate) fn move_aside(&self, file: &str, aside: &Path) -> Result<()> {
        match fs::rename(self.path(file), aside.join(file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            moved => moved.with_context(|| format!("cannot move {file} to {}", aside.display())),
        }
    }

    fn subfolder(&self, kind: &str, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(kind).join(name);
        fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        Ok(dir)
    }
}

/// Where a run's result goes, within the folder.
pub(crate) fn run_file(measure: &str, trial: &str, round: u32) -> String {
    format!("{RUNS}/{measure}_{trial}_{round:02}.json")
}

fn lock(dir: &Path) -> Result<File> {
    let lock = File::options()
        .create(true)
        .append(true)
        .open(dir.join(MARKER))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another meshbench is writing to it");
    }
    Ok(lock)
}

/// The first of `dir/1`, `dir/2` and so on that does not exist.
fn unused(dir: &Path) -> PathBuf {
    (1_u64..)
        .map(|number| dir.join(number.to_string()))
        .find(|path| !path.exists())
        .expect("the range is endless")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(dir: &Path) -> String {
        format!("{:#}", Output::open(dir).err().unwrap())
    }

    #[test]
    fn earlier_results_are_moved_aside() {
        let dir = tempfile::tempdir().unwrap();
        for text in ["first", "second", "third"] {
            let output = Output::open(dir.path()).unwrap();
            assert_eq!(fs::read_dir(dir.path().join(RUNS)).unwrap().count(), 0);
            output.save("runs/a.json", text).unwrap();
        }
        let read = |file| fs::read_to_string(dir.path().join(file)).unwrap();
        assert_eq!(read("previous/1/runs/a.json"), "first");
        assert_eq!(read("previous/2/runs/a.json"), "second");
        assert_eq!(read("runs/a.json"), "third");
    }

    #[test]
    fn files_of_others_are_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(REPORT), "mine").unwrap();
        for _ in 0..2 {
            assert!(refusal(dir.path()).contains("`report.html`, which meshbench did not"));
        }
        assert_eq!(fs::read(dir.path().join(REPORT)).unwrap(), b"mine");
    }

    #[test]
    fn one_study_writes_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let _first = Output::open(dir.path()).unwrap();
        assert!(refusal(dir.path()).contains("another meshbench"));
    }
}
