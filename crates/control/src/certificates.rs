//! Following a certificate folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_identity::{Credentials, CredentialsError, PemFiles, Usage, Validity};
use tracing::warn;

use crate::health::Reload;
use crate::watch::Watch;

/// A certificate that is valid this soon is from a CA whose clock is ahead, and is quietly waited for.
const CLOCK_SKEW: Duration = Duration::from_secs(60);
/// How long before a certificate's expiry the warnings start at the earliest, and end.
const LONGEST_NOTICE: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const SHORTEST_NOTICE: Duration = Duration::from_secs(60 * 60);

pub(crate) struct Certificates {
    dir: PathBuf,
    watch: Watch,
    files: PemFiles,
    pub(crate) current: Arc<Credentials>,
    is_out_of_date: bool,
    /// What was left of the certificate's life when its expiry was last announced.
    left_at_warning: Option<Duration>,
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
            is_out_of_date: false,
            left_at_warning: None,
        };
        certificates.warn_of_dates();
        Ok(certificates)
    }

    /// Has the next poll read the files, however they look.
    pub(crate) fn force(&mut self) {
        self.watch.force();
    }

    /// `None` if there was nothing to read, or the new certificate is about to become valid.
    pub(crate) fn poll(&mut self) -> Option<Result<Reload, String>> {
        self.warn_of_dates();
        match self.watch.poll(|| PemFiles::read(&self.dir))? {
            Ok(files) => self.replace(files).transpose(),
            Err(error) => Some(Err(error.to_string())),
        }
    }

    fn replace(&mut self, files: PemFiles) -> Result<Option<Reload>, String> {
        if files == self.files {
            return Ok(Some(Reload::Same));
        }
        // A certificate that has arrived before its key fails here, and is read again with the key.
        let credentials = files.parse().map_err(|error| error.to_string())?;
        let now = SystemTime::now();
        if let Some(fault) = regression(&self.current, &credentials, now) {
            // Time alone can make the new one valid, or the one in force no better.
            self.watch.forget();
            return match credentials.validity().not_before.duration_since(now) {
                Ok(wait) if wait <= CLOCK_SKEW => Ok(None),
                _ => Err(format!("{}: {fault}", files.chain_path().display())),
            };
        }
        (self.files, self.current) = (files, Arc::new(credentials));
        (self.is_out_of_date, self.left_at_warning) = (false, None);
        Ok(Some(Reload::Applied))
    }

    fn warn_of_dates(&mut self) {
        let (validity, now) = (self.current.validity(), SystemTime::now());
        if let Some(left) = expiry_warning(validity, now, self.left_at_warning) {
            self.left_at_warning = Some(left);
            let expiry = jiff::Timestamp::try_from(validity.not_after).ok();
            warn!(
                target: "reload",
                file = %self.files.chain_path().display(),
                expiry = expiry.map(display),
                "the certificate expires soon; renew it"
            );
        }
        let is_out_of_date = !validity.contains(now);
        if is_out_of_date && !self.is_out_of_date {
            warn!(
                target: "reload",
                file = %self.files.chain_path().display(),
                "the certificate has expired or is not valid yet, so peers will refuse it; renew it, or check the clock"
            );
        }
        self.is_out_of_date = is_out_of_date;
    }
}

/// The time that is left, if a warning is due: in the last fifth of a certificate's life, which is
/// later than cert-manager and SPIRE renew, and again whenever the time has halved.
fn expiry_warning(
    validity: Validity,
    now: SystemTime,
    left_at_warning: Option<Duration>,
) -> Option<Duration> {
    let left = validity.not_after.duration_since(now).ok()?;
    let life = left + now.duration_since(validity.not_before).ok()?;
    let is_due = match left_at_warning {
        None => left <= LONGEST_NOTICE.min(life / 5),
        Some(earlier) => left <= earlier / 2 && earlier > SHORTEST_NOTICE,
    };
    is_due.then_some(left)
}

/// Why peers would refuse the `new` certificate where they accept the `current` one. The text has no
/// time in it, since it is logged whenever it changes.
fn regression(current: &Credentials, new: &Credentials, now: SystemTime) -> Option<String> {
    // An edit of the roots alone may withdraw one, and so is never held back.
    if new.chain() == current.chain() || !current.validity().contains(now) {
        return None;
    }
    if new.validity().not_after < now {
        return Some("the new certificate has expired; renew it".into());
    }
    if new.validity().not_before > now {
        return Some("the new certificate is not valid yet; it is used once it is".into());
    }
    // Both are held to the new roots. If those lack the CA in force too, it was withdrawn, or only
    // the peers list ours.
    let fault = [Usage::ServerAuth, Usage::ClientAuth]
        .into_iter()
        .filter(|&usage| new.verify_peer(current, now, usage).is_ok())
        .find_map(|usage| new.verify_chain(now, usage).err())?;
    Some(match fault.is_out_of_date() {
        true => "an intermediate of the new certificate has expired or is not valid yet".into(),
        false => format!("peers with these roots would refuse the new certificate: {fault}"),
    })
}

#[cfg(test)]
mod tests {
    use culvert_testkit::certs::TestCa;

    use super::*;

    /// The whole hours that are left at each warning.
    fn warnings(life_in_days: u64) -> Vec<u64> {
        let hours = |count| Duration::from_secs(count * 60 * 60);
        let not_before = SystemTime::UNIX_EPOCH;
        let validity = Validity {
            not_before,
            not_after: not_before + hours(life_in_days * 24),
        };
        let mut last = None;
        let due = (0..life_in_days * 24 + 2).filter_map(|age| {
            last = Some(expiry_warning(validity, not_before + hours(age), last)?);
            last.map(|left| left.as_secs() / 3600)
        });
        due.collect()
    }

    #[test]
    fn an_expiry_is_announced_late_in_life_and_then_ever_more_often() {
        assert_eq!(warnings(1), [4, 2, 1]);
        assert_eq!(warnings(30), [144, 72, 36, 18, 9, 4, 2, 1]);
        assert_eq!(warnings(3650)[..2], [720, 360]);
    }

    #[test]
    fn a_doubtful_certificate_is_better_than_one_that_has_expired() {
        let (ca, id) = (TestCa::new(), "cluster.local/ns/shop/sa/web");
        let (doubtful, now) = (ca.foreign_credentials(id), SystemTime::now());
        assert!(regression(&ca.credentials(id), &doubtful, now).is_some());
        assert_eq!(
            regression(&ca.expired_credentials(id), &doubtful, now),
            None
        );
    }
}
