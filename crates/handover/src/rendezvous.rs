//! The folder in which the proxies of a node find each other. Each listens on a socket of its own.
//!
//! Paths go through `/proc/self/fd`, so that what was checked is what is used.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sender::Successor;
use crate::socket::{FileId, Link};

/// A younger socket that refuses connections may be about to listen.
const DEAD_AFTER: Duration = Duration::from_secs(60);

/// This process's place in the folder. Dropping it removes its socket.
pub struct Rendezvous {
    folder: File,
    name: String,
    file: FileId,
}

impl Rendezvous {
    /// Listens in `folder`, which is made if need be, and must be this user's alone. The listener
    /// does not block.
    pub fn join(folder: &Path) -> io::Result<(Self, UnixListener)> {
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let folder = open_path(folder)?;
        let (found, user) = (folder.metadata()?, rustix::process::geteuid().as_raw());
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            let cause = format!("it must be a folder of user {user} with mode 0700, and no link");
            return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
        }
        let name = format!("{:016x}.sock", rand::random::<u64>());
        let path = path_of(&folder).join(&name);
        let listener = UnixListener::bind(&path)?;
        listener.set_nonblocking(true)?;
        let file = id(&fs::symlink_metadata(path)?);
        Ok((Self { folder, name, file }, listener))
    }

    /// The link to a process that the listener has accepted.
    pub fn link(&self, stream: UnixStream) -> Link {
        let file = Some(self.file);
        Link { stream, file }
    }

    /// Removes our socket, so that nobody else finds it.
    pub fn leave(&self) {
        // One that stays is removed by the next process to find it dead.
        let _ = fs::remove_file(path_of(&self.folder).join(&self.name));
    }

    /// The other processes that listen, the newest first. Sockets of dead ones are removed.
    pub fn others(&self) -> io::Result<Vec<Arc<dyn Successor>>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(path_of(&self.folder))? {
            let path = entry?.path();
            let Ok(other) = open_path(&path).map(Other) else {
                continue;
            };
            let found = other.0.metadata()?;
            // By name, since a successor's socket may get the inode that ours had.
            if !found.file_type().is_socket() || path.ends_with(&self.name) {
                continue;
            }
            let made = found.modified()?;
            match other.connect() {
                Ok(_) => all.push((made, other)),
                Err(error) if error.kind() != ErrorKind::ConnectionRefused => {}
                Err(_) if made.elapsed().is_ok_and(|age| age > DEAD_AFTER) => {
                    let _ = fs::remove_file(path);
                }
                Err(_) => {}
            }
        }
        all.sort_by_key(|(made, _)| Reverse(*made));
        Ok(all.into_iter().map(|(_, it)| Arc::new(it) as _).collect())
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The file of another process's socket.
struct Other(File);

impl Successor for Other {
    fn connect(&self) -> io::Result<Link> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(path_of(&self.0))?)?;
        Ok(Link {
            stream: socket.into(),
            file: Some(id(&self.0.metadata()?)),
        })
    }
}

/// Takes hold of whatever has this name. A link is not followed.
fn open_path(path: &Path) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn id(file: &fs::Metadata) -> FileId {
    (file.dev(), file.ino())
}
