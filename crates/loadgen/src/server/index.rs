//! The checksums of `data/index.tsv` and the words that a search looks in, kept so that each version of a file is read only once.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use culvert_results::RunResult;

/// An entry for each file that the directory had at the last request.
#[derive(Default)]
pub(super) struct Index(HashMap<String, (Version, Option<Summary>)>);

/// Any write, rename or change of permissions alters one of these.
#[derive(PartialEq)]
struct Version {
    inode: u64,
    length: u64,
    changed: (i64, i64),
}

#[derive(Clone)]
pub(super) struct Summary {
    pub(super) length: usize,
    /// MD5, in base64.
    pub(super) checksum: String,
    /// The start of its labels and of its target, in lower case.
    pub(super) words: String,
}

impl Index {
    /// Summarises those of `files` that are results. `read` gives a file's bytes and content if it is one.
    pub(super) fn update(
        &mut self,
        files: impl Iterator<Item = (String, Metadata)>,
        mut read: impl FnMut(&str) -> Option<(Vec<u8>, RunResult)>,
    ) -> Vec<(String, Summary)> {
        let (mut earlier, mut results) = (std::mem::take(&mut self.0), Vec::new());
        for (name, file) in files {
            let version = Version {
                inode: file.ino(),
                length: file.len(),
                changed: (file.ctime(), file.ctime_nsec()),
            };
            let summary = match earlier.remove(&name) {
                Some((known, summary)) if known == version => summary,
                _ => read(&name).map(|(bytes, result)| Summary {
                    words: format!("{:.1000} {:.1000}", result.labels, result.target())
                        .to_lowercase(),
                    length: bytes.len(),
                    checksum: STANDARD.encode(md5::compute(&bytes).0),
                }),
            };
            results.extend(summary.clone().map(|summary| (name.clone(), summary)));
            self.0.insert(name, (version, summary));
        }
        results
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_changed_file_is_read_again() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        let mut index = Index::default();
        let mut files_read = || {
            let mut read = String::new();
            let files = ["a", "b"].map(|name| (name.to_owned(), path(name).metadata().unwrap()));
            let listed = index.update(files.into_iter(), |name| {
                read += name;
                Some((fs::read(path(name)).ok()?, RunResult::default()))
            });
            (read, listed[1].1.length)
        };
        for name in ["a", "b"] {
            fs::write(path(name), "1").unwrap();
        }
        assert_eq!(files_read(), ("ab".into(), 1));
        assert_eq!(files_read(), (String::new(), 1));
        fs::write(path("b"), "22").unwrap();
        assert_eq!(files_read(), ("b".into(), 2));
    }
}
