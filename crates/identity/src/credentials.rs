//! One workload's certificate, key and trusted roots.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};
use zeroize::Zeroizing;

use crate::verify::{self, IdentityError};
use crate::{PemError, SpiffeId, Validity, pem, tls};

/// The leaf and its intermediates, in a certificate folder.
pub const CHAIN_FILE: &str = "cert-chain.pem";
/// The leaf's private key, in a certificate folder.
pub const KEY_FILE: &str = "key.pem";
/// The trusted roots, in a certificate folder.
pub const ROOTS_FILE: &str = "root-cert.pem";

/// Several times the size of a whole public root bundle.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// What a workload needs to open and accept tunnels.
///
/// The dates are not checked here: peers do that, and [`validity`](Self::validity) tells the owner.
pub struct Credentials {
    id: SpiffeId,
    validity: Validity,
    configs: tls::Configs,
}

impl Credentials {
    /// Loads `cert-chain.pem`, `key.pem` and `root-cert.pem` from `dir`.
    pub fn from_dir(dir: &Path) -> Result<Self, CredentialsError> {
        PemFiles::read(dir)?.parse()
    }

    /// Builds credentials from the contents of those three files.
    pub fn from_pem(chain: &[u8], key: &[u8], roots: &[u8]) -> Result<Self, CredentialsError> {
        Self::parse(Path::new(""), chain, key, roots)
    }

    fn parse(dir: &Path, chain: &[u8], key: &[u8], roots: &[u8]) -> Result<Self, CredentialsError> {
        let fail = |file, problem| CredentialsError {
            path: dir.join(file),
            problem,
        };
        let mut chain = pem::certificates(chain).map_err(|e| fail(CHAIN_FILE, e.into()))?;
        let key = pem::private_key(key).map_err(|e| fail(KEY_FILE, e.into()))?;
        let roots = pem::certificates(roots).map_err(|e| fail(ROOTS_FILE, e.into()))?;

        let validity = validity_of(&chain).ok_or_else(|| fail(CHAIN_FILE, Problem::NotX509))?;
        let id = verify::identities(&chain[0])
            .into_iter()
            .next()
            .ok_or_else(|| fail(CHAIN_FILE, Problem::NoIdentity))?;
        // Istio's files end the chain with the root, which peers already have.
        while chain.len() > 1 && chain.last().is_some_and(|last| roots.contains(last)) {
            chain.pop();
        }

        let provider = tls::provider();
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|_| fail(KEY_FILE, Problem::UnusableKey))?;
        let certified = CertifiedKey::new(chain, key);
        certified
            .keys_match()
            .map_err(|_| fail(KEY_FILE, Problem::KeyMismatch))?;

        let mut store = RootCertStore::empty();
        for root in roots {
            store
                .add(root)
                .map_err(|_| fail(ROOTS_FILE, Problem::NotX509))?;
        }
        let configs = tls::Configs::new(provider, &id, certified, store)
            .map_err(|e| fail(ROOTS_FILE, Problem::Tls(e)))?;
        Ok(Self {
            id,
            validity,
            configs,
        })
    }

    /// The identity that these credentials prove.
    pub fn id(&self) -> &SpiffeId {
        &self.id
    }

    /// When the leaf certificate is valid.
    pub fn validity(&self) -> Validity {
        self.validity
    }

    /// Accepts clients whose chain leads to our roots and who have an identity in our trust domain.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.configs.server()
    }

    /// Accepts a server whose chain leads to our roots and who has one of the `expected` identities.
    ///
    /// The server name given to rustls is neither sent nor checked.
    pub fn client_config(&self, expected: &[SpiffeId]) -> Arc<ClientConfig> {
        self.configs.client(expected)
    }

    /// The identity on which [`server_config`](Self::server_config) accepted the client's `chain`.
    pub fn peer_identity(&self, chain: &[CertificateDer<'_>]) -> Result<SpiffeId, IdentityError> {
        let leaf = chain.first().ok_or(IdentityError::Missing)?;
        verify::client_identity(leaf, self.id.trust_domain())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

/// The dates of the first certificate, if all of them parse.
pub fn validity_of(chain: &[CertificateDer<'_>]) -> Option<Validity> {
    let at =
        |seconds: i64| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.max(0).unsigned_abs());
    let parsed = chain
        .iter()
        .map(|der| X509Certificate::from_der(der).ok())
        .collect::<Option<Vec<_>>>()?;
    let dates = parsed.first()?.1.validity();
    Some(Validity {
        not_before: at(dates.not_before.timestamp()),
        not_after: at(dates.not_after.timestamp()),
    })
}

/// The bytes of a certificate folder, which can be compared to notice a change.
#[derive(Clone, PartialEq, Eq)]
pub struct PemFiles {
    dir: PathBuf,
    chain: Zeroizing<Vec<u8>>,
    key: Zeroizing<Vec<u8>>,
    roots: Zeroizing<Vec<u8>>,
}

impl PemFiles {
    /// Reads the three files in `dir`.
    pub fn read(dir: &Path) -> Result<Self, CredentialsError> {
        Ok(Self {
            dir: dir.to_owned(),
            chain: read(dir.join(CHAIN_FILE))?,
            key: read(dir.join(KEY_FILE))?,
            roots: read(dir.join(ROOTS_FILE))?,
        })
    }

    /// Checks the files and builds credentials from them.
    pub fn parse(&self) -> Result<Credentials, CredentialsError> {
        Credentials::parse(&self.dir, &self.chain, &self.key, &self.roots)
    }
}

fn read(path: PathBuf) -> Result<Zeroizing<Vec<u8>>, CredentialsError> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(8192));
    let read =
        File::open(&path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
    let problem = match read {
        Ok(len) if len as u64 <= MAX_FILE_SIZE => return Ok(bytes),
        Ok(_) => Problem::TooLarge,
        Err(error) => Problem::Unreadable(error),
    };
    Err(CredentialsError { path, problem })
}

/// A certificate file that cannot be used. The message starts with its path.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct CredentialsError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(
        "cannot read: {0}; the folder must hold a readable {CHAIN_FILE}, {KEY_FILE} and {ROOTS_FILE}"
    )]
    Unreadable(io::Error),
    #[error("larger than 1 MiB; check that it is the right file")]
    TooLarge,
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error("holds a block that is not an X.509 certificate; copy the file again")]
    NotX509,
    #[error(
        "the first certificate has no URI SAN like spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/SERVICE-ACCOUNT; \
         put the workload's certificate first, or make one with `culvert ca issue`"
    )]
    NoIdentity,
    #[error("the key cannot be used; give an ECDSA, Ed25519 or RSA (2048 bits or more) key")]
    UnusableKey,
    #[error(
        "the key does not belong to the first certificate in {CHAIN_FILE}; replace both together"
    )]
    KeyMismatch,
    #[error("cannot set up TLS: {0}")]
    Tls(rustls::Error),
}
