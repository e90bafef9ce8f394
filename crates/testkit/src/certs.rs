//! Throw-away certificates. Identities are given with or without `spiffe://`, and failures panic.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_identity::{
    CHAIN_FILE, Ca, Credentials, Issued, KEY_FILE, ROOTS_FILE, SpiffeId, Validity,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Parses an identity.
pub fn id(text: &str) -> SpiffeId {
    SpiffeId::from_uri_or_principal(text).expect("a valid identity")
}

/// A root of its own. Certificates of one `TestCa` are foreign to another.
pub struct TestCa(Ca);

impl TestCa {
    /// Makes a new root.
    pub fn new() -> Self {
        let validity = Validity {
            not_before: SystemTime::now() - 7 * DAY,
            ..valid()
        };
        Self(Ca::generate(validity).expect("a new root"))
    }

    /// The root certificate, as PEM.
    pub fn root_pem(&self) -> &str {
        self.0.root_pem()
    }

    /// Valid credentials that trust this root.
    pub fn credentials(&self, identity: &str) -> Arc<Credentials> {
        self.trusting(&self.issue(identity, valid()))
    }

    /// Credentials that expired yesterday.
    pub fn expired_credentials(&self, identity: &str) -> Arc<Credentials> {
        self.trusting(&self.issue(identity, expired()))
    }

    /// Credentials that trust this root but were issued by another, so that only the peer objects.
    pub fn foreign_credentials(&self, identity: &str) -> Arc<Credentials> {
        self.trusting(&Self::new().issue(identity, valid()))
    }

    /// Writes a folder for `--cert-dir`, creating it or replacing its files.
    pub fn write_dir(&self, identity: &str, dir: impl AsRef<Path>) {
        self.write(&self.issue(identity, valid()), dir.as_ref());
    }

    /// Writes [`expired_credentials`](Self::expired_credentials) as a folder.
    pub fn write_expired_dir(&self, identity: &str, dir: impl AsRef<Path>) {
        self.write(&self.issue(identity, expired()), dir.as_ref());
    }

    /// Writes [`foreign_credentials`](Self::foreign_credentials) as a folder.
    pub fn write_foreign_dir(&self, identity: &str, dir: impl AsRef<Path>) {
        self.write(&Self::new().issue(identity, valid()), dir.as_ref());
    }

    /// A valid certificate for any IP addresses, DNS names and URIs.
    pub fn issue_for_names(&self, names: &[&str]) -> Issued {
        self.0
            .issue_for_names(names, valid())
            .expect("a new certificate")
    }

    /// Certifies the key of a signing request.
    pub(crate) fn sign(&self, request: &str, identity: &SpiffeId, validity: Validity) -> String {
        self.0
            .sign_request(request, identity, validity)
            .expect("a valid request")
    }

    fn issue(&self, identity: &str, validity: Validity) -> Issued {
        self.0
            .issue(&id(identity), validity)
            .expect("a new certificate")
    }

    fn trusting(&self, issued: &Issued) -> Arc<Credentials> {
        let credentials = Credentials::from_pem(
            issued.certificate.as_bytes(),
            issued.key.as_bytes(),
            self.root_pem().as_bytes(),
        );
        Arc::new(credentials.expect("usable credentials"))
    }

    fn write(&self, issued: &Issued, dir: &Path) {
        fs::create_dir_all(dir).expect("a folder for certificates");
        for (name, text) in [
            (CHAIN_FILE, issued.certificate.as_str()),
            (KEY_FILE, issued.key.as_str()),
            (ROOTS_FILE, self.root_pem()),
        ] {
            fs::write(dir.join(name), text).expect("a writable folder");
        }
    }
}

impl Default for TestCa {
    fn default() -> Self {
        Self::new()
    }
}

fn valid() -> Validity {
    Validity::starting_now(DAY)
}

fn expired() -> Validity {
    let now = SystemTime::now();
    Validity {
        not_before: now - 2 * DAY,
        not_after: now - DAY,
    }
}
