//! Noticing that files have changed, and that their writer has finished.
//!
//! Polling follows symlinks afresh each time, so it survives the `..data` swap of a ConfigMap. It
//! compares metadata, so an idle proxy does not reread a large policy twice a second.
//!
//! A large folder is scanned less often, and inotify says when a scan should not wait. The scans
//! remain for what it misses: a link to a file elsewhere, and another host's writes over NFS.

mod inotify;

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use culvert_yaml::has_resource_extension;

use self::inotify::Inotify;

/// The folder entries that a poll looks at on average, while nothing changes.
const ENTRIES_PER_POLL: usize = 500;

/// Watches come out of an allowance that all the user's processes share.
const MAX_WATCHED_FOLDERS: usize = 1024;

pub(crate) struct Watch {
    paths: Vec<PathBuf>,
    /// The state at the last scan.
    seen: u64,
    /// The last state that was read in full.
    handled: Option<u64>,
    /// How many polls may pass without a scan.
    rest: usize,
    /// The state of `paths` themselves at the last scan. Their own folders are not watched.
    roots: u64,
    /// Only a large folder has one.
    inotify: Option<Inotify>,
}

impl Watch {
    /// Follows files and folders. The first read is always due, in case of a change during start-up.
    pub(crate) fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut watch = Self {
            paths: Vec::from_iter(paths),
            seen: 0,
            handled: None,
            rest: 0,
            roots: 0,
            inotify: None,
        };
        watch.force();
        watch
    }

    /// Calls `read` if the files have changed and then stayed as they were since the last poll.
    ///
    /// A read that a write overtook is thrown away, and one that failed is made again next time.
    pub(crate) fn poll<T, E>(
        &mut self,
        read: impl FnOnce() -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        let has_news = self.inotify.as_ref().is_some_and(Inotify::take_news);
        if self.rest > 0 && !has_news && self.roots == roots(&self.paths) {
            self.rest -= 1;
            return None;
        }
        if !self.is_unchanged() || self.is_settled() || self.paths.iter().any(|it| is_pipe(it)) {
            return None;
        }
        let result = read();
        if !self.is_unchanged() {
            return None;
        }
        self.handled = result.is_ok().then_some(self.seen);
        Some(result)
    }

    /// Whether the files were last seen as they were last read.
    pub(crate) fn is_settled(&self) -> bool {
        self.handled == Some(self.seen)
    }

    /// Makes a read due although the files are the same.
    pub(crate) fn forget(&mut self) {
        (self.handled, self.rest) = (None, 0);
    }

    /// Makes a read due at the next poll, even if the files have only just changed.
    pub(crate) fn force(&mut self) {
        self.is_unchanged();
        self.forget();
    }

    /// Scans the files, and says whether they are as at the scan before.
    fn is_unchanged(&mut self) -> bool {
        self.roots = roots(&self.paths);
        let (now, entries) = scan(&self.paths, self.inotify.as_ref());
        let is_unchanged = std::mem::replace(&mut self.seen, now) == now;
        let mut may_rest = is_unchanged;
        if entries >= ENTRIES_PER_POLL && self.inotify.is_none() {
            self.inotify = Inotify::new();
            // It takes one more scan to watch the folders.
            may_rest &= self.inotify.is_none();
        }
        self.rest = if may_rest {
            entries / ENTRIES_PER_POLL
        } else {
            0
        };
        is_unchanged
    }
}

/// Whether `path` can be read only once, like a shell's `<(...)`.
fn is_pipe(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn roots(paths: &[PathBuf]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for metadata in paths.iter().filter_map(|path| fs::metadata(path).ok()) {
        stamp(&metadata, &mut hasher);
    }
    hasher.finish()
}

fn stamp(metadata: &Metadata, hasher: &mut DefaultHasher) {
    (metadata.dev(), metadata.ino(), metadata.len()).hash(hasher);
    (metadata.mtime(), metadata.mtime_nsec()).hash(hasher);
    (metadata.ctime(), metadata.ctime_nsec()).hash(hasher);
}

/// The state of all the files, and how many folder entries it took to learn it.
fn scan(paths: &[PathBuf], inotify: Option<&Inotify>) -> (u64, usize) {
    let (mut hasher, mut count) = (DefaultHasher::new(), 0);
    let mut folders = HashSet::new();
    let mut pending = paths.to_vec();
    while let Some(path) = pending.pop() {
        path.hash(&mut hasher);
        let Ok(metadata) = fs::metadata(&path) else {
            continue;
        };
        if !metadata.is_dir() {
            stamp(&metadata, &mut hasher);
        } else if folders.insert((metadata.dev(), metadata.ino())) {
            if let Some(inotify) = inotify.filter(|_| folders.len() <= MAX_WATCHED_FOLDERS) {
                inotify.watch(&path);
            }
            fs::read_link(path.join("..data")).ok().hash(&mut hasher);
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            let visible = entries
                .inspect(|_| count += 1)
                .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
            let start = pending.len();
            // A busy log beside the policies must not keep the folder from ever settling.
            pending.extend(
                visible
                    .map(|entry| entry.path())
                    .filter(|path| has_resource_extension(path) || path.is_dir()),
            );
            pending[start..].sort();
        }
    }
    (hasher.finish(), count)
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
    fn a_large_folder_is_seldom_scanned_yet_an_edit_is_seen_at_once() {
        const REST: usize = 6;
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::create_dir_all(path("policies/team")).unwrap();
        for i in 0..REST * ENTRIES_PER_POLL {
            fs::write(path(&format!("policies/team/{i}.yaml")), "").unwrap();
        }
        fs::write(path("policies/proxy.log"), "").unwrap();
        fs::write(path("elsewhere"), "").unwrap();
        std::os::unix::fs::symlink(path("elsewhere"), path("policies/link.yaml")).unwrap();
        let mut watch = Watch::new([path("policies")]);
        let mut polls_until_read = || (1..100).find(|_| watch.poll(|| Ok::<_, ()>(())).is_some());
        assert_eq!(polls_until_read(), Some(1));

        fs::write(path("policies/team/7.yaml"), "edited").unwrap();
        assert_eq!(polls_until_read(), Some(2));

        // Only a scan can notice this one, so its delay counts the polls that made none.
        fs::write(path("elsewhere"), "edited").unwrap();
        fs::write(path("policies/proxy.log"), "unrelated").unwrap();
        assert_eq!(polls_until_read(), Some(REST + 2));

        fs::rename(path("policies"), path("away")).unwrap();
        assert_eq!(polls_until_read(), Some(2));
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
        assert_eq!(
            watch.poll(|| Err::<(), _>("out of descriptors")),
            Some(Err("out of descriptors"))
        );
        assert_eq!(watch.poll(|| Ok::<_, ()>(2)), Some(Ok(2)));
    }
}
