//! Noticing that files have changed, and that their writer has finished.
//!
//! Polling follows symlinks afresh each time, so it survives the `..data` swap of a ConfigMap. It
//! compares metadata, so an idle proxy does not reread a large policy twice a second.

use std::collections::HashSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) struct Watch {
    paths: Vec<PathBuf>,
    /// The state at the last poll.
    seen: u64,
    /// The last state that was read in full.
    handled: Option<u64>,
}

impl Watch {
    /// Follows files and folders. The first read is always due, in case of a change during start-up.
    pub(crate) fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let paths = Vec::from_iter(paths);
        Self {
            seen: stamp(&paths),
            paths,
            handled: None,
        }
    }

    /// Calls `read` if the files have changed and then stayed as they were since the last poll.
    ///
    /// A read that a write overtook is thrown away, and one that failed is made again next time.
    pub(crate) fn poll<T, E>(
        &mut self,
        read: impl FnOnce() -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        let now = stamp(&self.paths);
        let settled = std::mem::replace(&mut self.seen, now) == now;
        if !settled || self.handled == Some(now) || self.paths.iter().any(|path| is_pipe(path)) {
            return None;
        }
        let result = read();
        if stamp(&self.paths) != now {
            return None;
        }
        self.handled = result.is_ok().then_some(now);
        Some(result)
    }

    /// Makes a read due although the files are the same.
    pub(crate) fn forget(&mut self) {
        self.handled = None;
    }
}

/// Whether `path` can be read only once, like a shell's `<(...)`.
fn is_pipe(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn stamp(paths: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    let mut folders = HashSet::new();
    let mut pending = paths.to_vec();
    while let Some(path) = pending.pop() {
        path.hash(&mut hasher);
        let Ok(metadata) = fs::metadata(&path) else {
            continue;
        };
        let id = (metadata.dev(), metadata.ino());
        if !metadata.is_dir() {
            (
                id,
                metadata.len(),
                metadata.modified().ok(),
                metadata.ctime(),
                metadata.ctime_nsec(),
            )
                .hash(&mut hasher);
        } else if folders.insert(id) {
            fs::read_link(path.join("..data")).ok().hash(&mut hasher);
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            let visible =
                entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
            let start = pending.len();
            pending.extend(
                visible
                    .map(|entry| entry.path())
                    .filter(|path| may_hold_policy(path)),
            );
            pending[start..].sort();
        }
    }
    hasher.finish()
}

/// A busy log beside the policies must not keep the folder from ever settling.
fn may_hold_policy(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["yaml", "yml", "json"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
        || path.is_dir()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_read_once_and_only_after_it_has_settled() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("a.yaml");
        fs::write(&file, "1").unwrap();
        let mut watch = Watch::new([dir.path().to_owned()]);
        let mut poll = || watch.poll(|| fs::read_to_string(&file)).map(Result::unwrap);
        assert_eq!([poll(), poll()], [Some("1".to_owned()), None]);

        fs::write(&file, "22").unwrap();
        assert_eq!(poll(), None);
        fs::write(&file, "333").unwrap();
        assert_eq!(poll(), None);
        fs::write(dir.path().join("proxy.log"), "unrelated").unwrap();
        assert_eq!([poll(), poll()], [Some("333".to_owned()), None]);
    }

    #[test]
    fn overtaken_and_failed_reads_are_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("a.yaml");
        let mut watch = Watch::new([file.clone()]);
        assert!(
            watch
                .poll(|| fs::write(&file, "written during the read"))
                .is_none()
        );
        assert_eq!(watch.poll(|| Ok::<_, ()>(1)), None);
        assert_eq!(
            watch.poll(|| Err::<(), _>("out of descriptors")),
            Some(Err("out of descriptors"))
        );
        assert_eq!(watch.poll(|| Ok::<_, ()>(2)), Some(Ok(2)));
    }
}
