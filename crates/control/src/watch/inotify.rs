//! The kernel's word that something has happened in a folder.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use culvert_yaml::has_resource_extension;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// Events read at once. A longer queue counts as news, so that a busy writer cannot hold the reader.
const MAX_EVENTS: usize = 16_384;

pub(super) struct Inotify(OwnedFd);

impl Inotify {
    /// `None` if the user has run out of instances.
    pub(super) fn new() -> Option<Self> {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        descriptor.ok().map(Self)
    }

    /// A folder that cannot be watched is left to the scans.
    pub(super) fn watch(&self, folder: &Path) {
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let contents = WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let _ = inotify::add_watch(&self.0, folder, names | contents);
    }

    /// Whether anything has happened since the last call, other than writes to a log or the like.
    pub(super) fn take_news(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.0, &mut buffer);
        let mut has_news = false;
        for _ in 0..MAX_EVENTS {
            let Ok(event) = events.next() else {
                return has_news;
            };
            let name = event.file_name().map(|it| OsStr::from_bytes(it.to_bytes()));
            has_news |= !event.events().contains(ReadFlags::MODIFY)
                || name.is_none_or(|name| has_resource_extension(Path::new(name)));
        }
        true
    }
}
