//! One workload's certificate, key and trusted roots.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_pki_types::{CertificateDer, UnixTime};
use x509_parser::prelude::{FromDer, X509Certificate};
use zeroize::Zeroizing;

use crate::verify::{self, IdentityError};
use crate::{
    ChainError, ChainReport, PemError, SpiffeId, TlsSettings, Usage, Validity, pem, spiffe, tls,
};

/// The leaf and its intermediates, in a certificate folder.
pub const CHAIN_FILE: &str = "cert-chain.pem";
/// The leaf's private key, in a certificate folder.
pub const KEY_FILE: &str = "key.pem";
/// The trusted roots, in a certificate folder.
pub const ROOTS_FILE: &str = "root-cert.pem";

/// The names of a folder's chain, key and roots.
type Layout = [&'static str; 3];
const ISTIO: Layout = [CHAIN_FILE, KEY_FILE, ROOTS_FILE];
const CERT_MANAGER: Layout = ["tls.crt", "tls.key", "ca.crt"];

/// Several times the size of a whole public root bundle.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// What a workload needs to open and accept tunnels.
///
/// The dates are not checked here: peers do that, and [`validity`](Self::validity) tells the owner.
pub struct Credentials {
    id: SpiffeId,
    validity: Validity,
    chain: Vec<CertificateDer<'static>>,
    roots: Vec<CertificateDer<'static>>,
    configs: tls::Configs,
}

impl Credentials {
    /// Loads `cert-chain.pem`, `key.pem` and `root-cert.pem` from `dir`, or else cert-manager's
    /// `tls.crt`, `tls.key` and `ca.crt`.
    pub fn from_dir(dir: &Path) -> Result<Self, CredentialsError> {
        PemFiles::read(dir)?.parse()
    }

    /// Builds credentials from the contents of those three files.
    pub fn from_pem(chain: &[u8], key: &[u8], roots: &[u8]) -> Result<Self, CredentialsError> {
        Self::parse(Path::new(""), ISTIO, [chain, key, roots])
    }

    fn parse(dir: &Path, layout: Layout, files: [&[u8]; 3]) -> Result<Self, CredentialsError> {
        let ([chain_file, key_file, roots_file], [chain, key, roots]) = (layout, files);
        let fail = |file, problem| CredentialsError {
            path: dir.join(file),
            problem,
        };
        let mut chain = pem::certificates(chain).map_err(|e| fail(chain_file, e.into()))?;
        let key = pem::private_key(key).map_err(|e| fail(key_file, e.into()))?;
        let roots = pem::certificates(roots).map_err(|e| fail(roots_file, e.into()))?;

        let validity = validity_of(&chain).ok_or_else(|| fail(chain_file, Problem::NotX509))?;
        let id = spiffe::identities(&chain[0])
            .into_iter()
            .next()
            .ok_or_else(|| fail(chain_file, Problem::NoIdentity))?;
        // Istio's files end the chain with the root, which peers already have.
        while chain.len() > 1 && chain.last().is_some_and(|last| roots.contains(last)) {
            chain.pop();
        }

        let provider = Arc::new(TlsSettings::installed().tunnel_provider());
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|_| fail(key_file, Problem::UnusableKey))?;
        let certified = CertifiedKey::new(chain.clone(), key);
        certified
            .keys_match()
            .map_err(|_| fail(key_file, Problem::KeyMismatch(chain_file)))?;

        let mut store = RootCertStore::empty();
        for root in &roots {
            store
                .add(root.clone())
                .map_err(|_| fail(roots_file, Problem::NotX509))?;
        }
        let configs = tls::Configs::new(provider, certified, store)
            .map_err(|e| fail(roots_file, Problem::Tls(e)))?;
        let mut credentials = Self {
            id,
            validity,
            chain,
            roots,
            configs,
        };
        credentials.validity.not_after = credentials.expiry();
        Ok(credentials)
    }

    /// The leaf's expiry, or an intermediate's if that comes first and the chain cannot do without it.
    fn expiry(&self) -> SystemTime {
        let leaf = self.validity;
        let is_needed = |expiry: &SystemTime| {
            let later = leaf.not_before.max(*expiry + Duration::from_secs(1));
            (self.verify_chain(later, Usage::ServerAuth)).is_err_and(|error| error.is_expiry())
        };
        let intermediates = self.chain[1..].chunks(1).filter_map(validity_of);
        let sooner = (intermediates.map(|it| it.not_after)).filter(|it| *it < leaf.not_after);
        sooner.filter(is_needed).min().unwrap_or(leaf.not_after)
    }

    /// The identity that these credentials prove.
    pub fn id(&self) -> &SpiffeId {
        &self.id
    }

    /// When the leaf certificate is valid, cut short if an intermediate that it needs expires first.
    pub fn validity(&self) -> Validity {
        self.validity
    }

    /// The leaf and its intermediates.
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    /// The roots that peers' certificates must lead to.
    pub fn roots(&self) -> &[CertificateDer<'static>] {
        &self.roots
    }

    /// Checks our own chain as a peer with our roots would at `time`.
    pub fn verify_chain(&self, time: SystemTime, usage: Usage) -> Result<(), ChainError> {
        self.verify_peer(self, time, usage)
    }

    /// Checks the chain of `peer` against our roots, as a handshake at `time` would.
    pub fn verify_peer(
        &self,
        peer: &Self,
        time: SystemTime,
        usage: Usage,
    ) -> Result<(), ChainError> {
        let time = time.duration_since(SystemTime::UNIX_EPOCH);
        let time = UnixTime::since_unix_epoch(time.unwrap_or_default());
        let (leaf, intermediates) = (&peer.chain[0], &peer.chain[1..]);
        let verified = (self.configs.chains).verify(leaf, intermediates, time, usage, None);
        verified
            .map(drop)
            .map_err(|cause| ChainError::new(cause, leaf, intermediates, usage))
    }

    /// Accepts clients whose chain leads to our roots and who have an identity in our trust domain.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.reporting_server_config(&[], &ChainReport::default())
    }

    /// [`server_config`](Self::server_config) for one handshake, which explains itself in `report`.
    /// It also accepts clients in these `aliases` of our trust domain.
    pub fn reporting_server_config(
        &self,
        aliases: &[String],
        report: &ChainReport,
    ) -> Arc<ServerConfig> {
        self.configs.server(&self.id, aliases, report)
    }

    /// Accepts a server whose chain leads to our roots and who has one of the `expected` identities.
    ///
    /// The server name given to rustls is neither sent nor checked.
    pub fn client_config(&self, expected: &[SpiffeId]) -> Arc<ClientConfig> {
        self.reporting_client_config(expected, &ChainReport::default())
    }

    /// [`client_config`](Self::client_config) for one handshake, which explains itself in `report`.
    pub fn reporting_client_config(
        &self,
        expected: &[SpiffeId],
        report: &ChainReport,
    ) -> Arc<ClientConfig> {
        self.configs.client(expected, report)
    }

    /// The identity on which a server configuration with these `aliases` accepted the client's `chain`.
    pub fn peer_identity(
        &self,
        chain: &[CertificateDer<'_>],
        aliases: &[String],
    ) -> Result<SpiffeId, IdentityError> {
        let leaf = chain.first().ok_or(IdentityError::Missing)?;
        verify::client_identity(leaf, self.id.trust_domain(), aliases)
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

/// The serial number in decimal, if the certificate parses.
pub fn serial_number_of(certificate: &CertificateDer<'_>) -> Option<String> {
    let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
    Some(parsed.serial.to_string())
}

/// The bytes of a certificate folder, which can be compared to notice a change.
#[derive(Clone, PartialEq, Eq)]
pub struct PemFiles {
    dir: PathBuf,
    layout: Layout,
    chain: Zeroizing<Vec<u8>>,
    key: Zeroizing<Vec<u8>>,
    roots: Zeroizing<Vec<u8>>,
}

impl PemFiles {
    /// Every path in `dir` that [`read`](Self::read) may look at.
    pub fn paths(dir: &Path) -> impl Iterator<Item = PathBuf> {
        let names = ISTIO.into_iter().chain(CERT_MANAGER);
        names.map(|name| dir.join(name))
    }

    /// Reads the three files in `dir`, by cert-manager's names if only those are in use.
    pub fn read(dir: &Path) -> Result<Self, CredentialsError> {
        let in_use = |layout: &Layout| dir.join(layout[0]).exists();
        let layout = [ISTIO, CERT_MANAGER]
            .into_iter()
            .find(in_use)
            .unwrap_or(ISTIO);
        let [chain, key, roots] = layout.map(|name| read(dir.join(name)));
        Ok(Self {
            dir: dir.to_owned(),
            layout,
            chain: chain?,
            key: key?,
            roots: roots?,
        })
    }

    /// The file that holds the workload's certificate.
    pub fn chain_path(&self) -> PathBuf {
        self.dir.join(self.layout[0])
    }

    /// Checks the files and builds credentials from them.
    pub fn parse(&self) -> Result<Credentials, CredentialsError> {
        Credentials::parse(
            &self.dir,
            self.layout,
            [&self.chain, &self.key, &self.roots],
        )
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
        "cannot read: {0}; the folder must hold a readable {CHAIN_FILE}, {KEY_FILE} and {ROOTS_FILE}, \
         or tls.crt, tls.key and ca.crt"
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
        "the key does not belong to the first certificate in {0}; put the workload's certificate first there, and replace both files together"
    )]
    KeyMismatch(&'static str),
    #[error("cannot set up TLS: {0}")]
    Tls(rustls::Error),
}
