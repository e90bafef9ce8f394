//! Files that are written whole or not at all.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, FallocateFlags, PROC_SUPER_MAGIC, access, fallocate, statfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tempfile::NamedTempFile;

/// Makes `content` the file at `path`. After a failure, the path holds what it held before.
///
/// Symbolic links are followed, and a file that is replaced keeps its owner and permissions. A
/// device, a pipe or an open descriptor, such as `/dev/stdout`, is simply written to.
pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let content = content.as_ref();
    match Target::of(path)? {
        Target::Standard(mut stream) => stream.write_all(content),
        Target::Stream => File::options().append(true).open(path)?.write_all(content),
        Target::New(path) => Ok(stage(&path, content, None)?.persist(&path).map(drop)?),
        Target::Existing(path, old) => {
            let staged = stage(&path, content, Some(&old));
            match staged.and_then(|staged| Ok(staged.persist(&path)?)) {
                Err(error) if forbids_renaming(&error) => overwrite(&path, content),
                outcome => outcome.map(drop),
            }
        }
    }
}

/// As [`write`], but fails with [`ErrorKind::AlreadyExists`] if the name is taken.
pub(crate) fn write_new(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let path = Path::new(".").join(path);
    stage(&path, content.as_ref(), None)?.persist_noclobber(&path)?;
    Ok(())
}

/// Fails if [`write`] is bound to. It leaves no trace.
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    match Target::of(path)? {
        Target::New(path) => stage(&path, b"", None).map(drop),
        _ => Ok(()),
    }
}

/// Whether [`write`] would take the place of a file.
pub(crate) fn is_replaced(path: &Path) -> bool {
    matches!(Target::of(path), Ok(Target::Existing(..)))
}

/// Whether [`write`] would make or replace a file, so that it can be done again.
pub(crate) fn is_file(path: &Path) -> bool {
    matches!(Target::of(path), Ok(Target::New(_) | Target::Existing(..)))
}

/// What a path leads to.
enum Target {
    /// Standard output or error, whose position in a file the shell shares.
    Standard(File),
    /// A device, a pipe, or another of this process's descriptors.
    Stream,
    New(PathBuf),
    Existing(PathBuf, Metadata),
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        let end = links(path).last().expect("the path itself comes first");
        let old = match fs::metadata(path) {
            Ok(old) if old.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(old) => old,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(error) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => return Err(error),
            Err(_) => return Ok(Self::New(end)),
        };
        let names_descriptor = links(path).any(|link| {
            statfs(directory(&link)).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
        });
        if names_descriptor && let Some(stream) = standard_stream(&old) {
            return Ok(Self::Standard(stream));
        }
        access(path, Access::WRITE_OK)?;
        Ok(match old.is_file() && !names_descriptor {
            true => Self::Existing(end, old),
            false => Self::Stream,
        })
    }
}

fn standard_stream(file: &Metadata) -> Option<File> {
    let is_same = |other: Metadata| (other.dev(), other.ino()) == (file.dev(), file.ino());
    [io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|stream| Some(File::from(stream.try_clone_to_owned().ok()?)))
        .find(|stream| stream.metadata().is_ok_and(is_same))
}

fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Puts `content` on disk in a hidden file beside `path`, which is removed unless it is renamed.
fn stage(path: &Path, content: &[u8], old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    // A write past `ulimit -f` would end the process with a signal.
    let limit = getrlimit(Resource::Fsize).current;
    if limit.is_some_and(|limit| content.len() as u64 > limit) {
        return Err(Errno::FBIG.into());
    }
    // A new file gets what the umask leaves. Any other is private until it has the old one's mode.
    let mode = if old.is_some() { 0o600 } else { 0o666 };
    let mut staged = tempfile::Builder::new()
        .prefix(".loadgen-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory(path))
        // The error would name the hidden file.
        .map_err(|error| io::Error::from(error.kind()))?;
    let file = staged.as_file_mut();
    if let Some(old) = old {
        let new = file.metadata()?;
        if (new.uid(), new.gid()) != (old.uid(), old.gid()) {
            fchown(&*file, Some(old.uid()), Some(old.gid()))?;
        }
        file.set_permissions(old.permissions())?;
    }
    file.write_all(content)?;
    file.sync_all()?;
    Ok(staged)
}

/// As for another user's file, one in a read-only directory, or one mounted into a container.
fn forbids_renaming(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    matches!(
        error.kind(),
        InvalidInput | PermissionDenied | ReadOnlyFilesystem | ResourceBusy
    )
}

/// Writes in place. The space is reserved first, so that a full disk leaves the old content.
fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    let length = content.len() as u64;
    match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, length.max(1)) {
        Ok(()) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    file.write_all(content)?;
    file.set_len(length)?;
    file.sync_all()
}

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// `path`, and each path that its symbolic links lead to in turn. All have a directory.
pub(super) fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    std::iter::successors(Some(Path::new(".").join(path)), follow).take(MAX_LINKS + 1)
}
