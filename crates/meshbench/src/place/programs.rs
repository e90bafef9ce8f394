//! Notices a program that is replaced during a study.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;

use crate::tools::{Tool, Tools};

/// The programs as they were when the study began.
pub(super) struct Programs<'a> {
    tools: &'a Tools,
    versions: BTreeMap<Tool, Option<FileVersion>>,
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
pub(crate) struct Replaced(Tool);

impl<'a> Programs<'a> {
    pub(super) fn note(tools: &'a Tools) -> Self {
        let versions = Tool::ALL
            .map(|tool| (tool, FileVersion::of(tools, tool)))
            .into();
        Self { tools, versions }
    }

    /// Does `work`, and fails if one of the programs that it `uses` has changed before or after it.
    pub(super) fn around<T>(&self, uses: &[Tool], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let check = || {
            let has_changed =
                |tool: &&Tool| FileVersion::of(self.tools, **tool) != self.versions[tool];
            (uses.iter().find(has_changed)).map_or(Ok(()), |tool| Err(Replaced(*tool)))
        };
        check()?;
        let outcome = work();
        // A change explains whatever else went wrong.
        check()?;
        outcome
    }
}

impl FileVersion {
    fn of(tools: &Tools, tool: Tool) -> Option<Self> {
        let path = tools.find(tool).ok()?;
        let file = path.metadata().ok()?;
        Some(Self {
            path,
            inode: file.ino(),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

impl fmt::Display for Replaced {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "the program {} changed during the study; put the earlier one back, with its date, and give --resume, or start again",
            self.0.name()
        )
    }
}

impl std::error::Error for Replaced {}
