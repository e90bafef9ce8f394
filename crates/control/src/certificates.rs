//! Following a certificate folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use culvert_identity::{Credentials, CredentialsError, PemFiles};
use tracing::warn;

use crate::health::Reload;
use crate::watch::Watch;

pub(crate) struct Certificates {
    dir: PathBuf,
    watch: Watch,
    files: PemFiles,
    pub(crate) current: Arc<Credentials>,
    warned: bool,
}

impl Certificates {
    pub(crate) fn load(dir: &Path) -> Result<Self, CredentialsError> {
        let watch = Watch::new(PemFiles::paths(dir));
        let files = PemFiles::read(dir)?;
        let current = Arc::new(files.parse()?);
        let mut certificates = Self {
            dir: dir.to_owned(),
            watch,
            files,
            current,
            warned: false,
        };
        certificates.warn_of_dates();
        Ok(certificates)
    }

    /// `None` if there was nothing to read.
    pub(crate) fn poll(&mut self) -> Option<Result<Reload, String>> {
        self.warn_of_dates();
        let files = self.watch.poll(|| PemFiles::read(&self.dir))?;
        Some(
            files
                .map_err(|error| error.to_string())
                .and_then(|files| self.replace(files)),
        )
    }

    fn replace(&mut self, files: PemFiles) -> Result<Reload, String> {
        if files == self.files {
            return Ok(Reload::Same);
        }
        // A certificate that has arrived before its key fails here, and is read again with the key.
        let credentials = files.parse().map_err(|error| error.to_string())?;
        let now = SystemTime::now();
        if credentials.validity().not_after < now && self.current.validity().contains(now) {
            return Err(format!(
                "{}: the new certificate has expired; renew it",
                files.chain_path().display()
            ));
        }
        (self.files, self.current, self.warned) = (files, Arc::new(credentials), false);
        Ok(Reload::Applied)
    }

    fn warn_of_dates(&mut self) {
        let invalid = !self.current.validity().contains(SystemTime::now());
        if invalid && !self.warned {
            warn!(
                target: "reload",
                file = %self.files.chain_path().display(),
                "the certificate has expired or is not valid yet, so peers will refuse it; renew it, or check the clock"
            );
        }
        self.warned = invalid;
    }
}
