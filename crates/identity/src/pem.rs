//! PEM files as editors and secret stores leave them.

use rustls_pki_types::pem::{self, PemObject};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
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
    let text = tidy(file);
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

/// The certificate blocks of `file` and nothing else, in case its key is kept in the same file.
pub(crate) fn only_certificates(file: &[u8]) -> String {
    let mut kept = String::new();
    let mut inside = false;
    for line in tidy(file).split_inclusive('\n') {
        inside |= line.starts_with("-----BEGIN CERTIFICATE-");
        if inside {
            kept.push_str(line);
        }
        inside &= !line.starts_with("-----END");
    }
    kept
}

/// The first private key in `file`.
pub(crate) fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let text = tidy(file);
    if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
        return Err(PemError::EncryptedKey);
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => PemError::NoKey,
        other => other.into(),
    })
}

/// Keeps the ASCII of `file`, with lines trimmed. PEM is all ASCII, so this undoes byte-order marks,
/// UTF-16, any line ending and indentation.
fn tidy(file: &[u8]) -> Zeroizing<String> {
    // Room for the worst case, so that growing leaves no copy of a key behind.
    let mut text = Zeroizing::new(String::with_capacity(file.len() * 2 + 1));
    for line in file.split(|byte| matches!(byte, b'\n' | b'\r')) {
        let Some(first) = line.iter().position(u8::is_ascii_graphic) else {
            continue;
        };
        let last = line.iter().rposition(u8::is_ascii_graphic).unwrap_or(first);
        for &byte in &line[first..=last] {
            if byte.is_ascii_graphic() || byte == b' ' {
                // `cat` joins END and BEGIN lines when a file lacks its final newline.
                if byte == b'-' && text.ends_with("-----") {
                    text.push('\n');
                }
                text.push(char::from(byte));
            }
        }
        text.push('\n');
    }
    text
}
