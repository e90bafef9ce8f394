//! Following the file of certificate revocation lists.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use culvert_identity::Revocations;
use tokio::sync::watch;
use tracing::warn;

use crate::background::in_background;
use crate::health::Reload;
use crate::watch::Watch;

/// Over a million entries.
const MAX_FILE_SIZE: u64 = 64 << 20;

pub(crate) struct RevocationFile {
    path: PathBuf,
    watch: Watch,
    /// Whether the file has ever been there.
    has_existed: bool,
    pub(crate) current: watch::Sender<Arc<Revocations>>,
}

impl RevocationFile {
    /// The file may come later, as istiod makes its ConfigMap only once there is a list.
    pub(crate) fn load(path: &Path) -> Result<Self, String> {
        let watch = Watch::new([path.to_owned()]);
        let bytes = read(path)?;
        if bytes.is_none() {
            warn!(target: "reload", file = %path.display(), "there is no revocation list yet");
        }
        Ok(Self {
            path: path.to_owned(),
            watch,
            has_existed: bytes.is_some(),
            current: watch::Sender::new(parse(path, &bytes.unwrap_or_default())?.into()),
        })
    }

    /// Has the next poll read the file, however it looks.
    pub(crate) fn force(&mut self) {
        self.watch.force();
    }

    /// `None` if there was nothing to read.
    pub(crate) async fn poll(&mut self) -> Option<Result<Reload, String>> {
        let read = self.watch.poll(|| read(&self.path))?;
        Some(self.replace(read).await)
    }

    async fn replace(&mut self, read: Result<Option<Vec<u8>>, String>) -> Result<Reload, String> {
        let path = self.path.clone();
        let bytes = match read? {
            Some(bytes) => bytes,
            None if !self.has_existed => return Ok(Reload::Same),
            None => {
                let path = path.display();
                return Err(format!("{path} has gone; to revoke nothing, make it empty"));
            }
        };
        self.has_existed = true;
        let lists = in_background(move || parse(&path, &bytes)).await?;
        if **self.current.borrow() == lists {
            return Ok(Reload::Same);
        }
        self.current.send_replace(lists.into());
        Ok(Reload::Applied)
    }
}

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<Vec<u8>>, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 <= MAX_FILE_SIZE => Ok(Some(bytes)),
        Ok(_) => Err(format!("{}: larger than 64 MiB", path.display())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{}: cannot read: {error}", path.display())),
    }
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Revocations, String> {
    Revocations::parse(bytes).map_err(|error| format!("{}: {error}", path.display()))
}
