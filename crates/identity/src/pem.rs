//! Certificates and keys in PEM files.

use rustls_pki_types::pem::{self, PemObject};
use rustls_pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use zeroize::Zeroizing;

/// Why a PEM file is of no use.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    /// No `CERTIFICATE` block.
    #[error("no certificate found; expected PEM text with a BEGIN CERTIFICATE line")]
    NoCertificate,
    /// No private key block.
    #[error("no private key found; expected PEM text with a BEGIN PRIVATE KEY line")]
    NoKey,
    /// The key needs a passphrase.
    #[error("the private key is encrypted; decrypt it with `openssl pkey`")]
    EncryptedKey,
    /// A block without its end.
    #[error("a PEM block has no END line; the file may be cut short, so copy it again")]
    Truncated,
    /// A boundary that does not start its line.
    #[error(
        "a PEM block is damaged: its BEGIN or END line is indented, or joined to other text; start each at the start of a line"
    )]
    Misplaced,
    /// A block that does not decode.
    #[error("a PEM block is damaged; copy the file again")]
    Damaged,
}

impl From<pem::Error> for PemError {
    // The library's own messages can quote the file, which may be a key.
    fn from(error: pem::Error) -> Self {
        match error {
            pem::Error::MissingSectionEnd { .. } => Self::Truncated,
            _ => Self::Damaged,
        }
    }
}

/// Every certificate in `file`; at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let text = decode(file);
    check_boundaries(&text)?;
    let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        return Err(PemError::NoCertificate);
    }
    // The parser skips a block whose first line it does not know, which would drop a certificate.
    if found.len() != text.matches("END CERTIFICATE-").count() {
        return Err(PemError::Damaged);
    }
    Ok(found)
}

/// Every revocation list in `file`. `None` if it has none, and is not blank.
pub(crate) fn revocation_lists(
    file: &[u8],
) -> Result<Option<Vec<CertificateRevocationListDer<'static>>>, PemError> {
    let text = decode(file);
    check_boundaries(&text)?;
    let found = CertificateRevocationListDer::pem_slice_iter(text.as_bytes());
    let found = found.collect::<Result<Vec<_>, _>>()?;
    // The parser would skip a list in DER that has been joined to these.
    let has_binary = !found.is_empty() && text.contains(|it| it < '\t');
    if has_binary || found.len() != text.matches("END X509 CRL-").count() {
        return Err(PemError::Damaged);
    }
    Ok((!found.is_empty() || text.trim().is_empty()).then_some(found))
}

/// The certificate blocks of `file` and nothing else, in case its key is kept in the same file.
pub(crate) fn only_certificates(file: &[u8]) -> String {
    let mut kept = String::new();
    let mut inside = false;
    for line in lines(&decode(file)) {
        inside |= line.starts_with("-----BEGIN CERTIFICATE-");
        if inside {
            kept.extend([line.trim_end(), "\n"]);
        }
        inside &= !line.starts_with("-----END");
    }
    kept
}

/// The first private key in `file`.
pub(crate) fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let text = decode(file);
    check_boundaries(&text)?;
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(PemError::EncryptedKey);
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => PemError::NoKey,
        other => other.into(),
    })
}

/// The text between blocks may be in any encoding, so malformed bytes are no error.
fn decode(file: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(encoding_rs::UTF_8.decode(file).0.into_owned())
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).filter(|line| !line.is_empty())
}

/// The parser sees a boundary only at the start of a line, and would skip any other's block.
fn check_boundaries(text: &str) -> Result<(), PemError> {
    let is_misplaced = |line: &str| {
        let mut boundaries = ["-----BEGIN ", "-----END "].into_iter();
        boundaries.any(|it| line.rfind(it).is_some_and(|at| at > 0))
    };
    match lines(text).any(is_misplaced) {
        true => Err(PemError::Misplaced),
        false => Ok(()),
    }
}
