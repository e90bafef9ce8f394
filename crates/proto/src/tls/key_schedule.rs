//! Traffic secrets, and the keys that follow from them (RFC 8446, sections 7.2 and 7.3).
//!
//! rustls can derive these keys too, but only from inside a value that cannot be saved. So the first
//! secrets are taken from its key log, and aws-lc's HKDF derives the rest.

use std::fmt;
use std::sync::{Mutex, OnceLock, PoisonError};

use aws_lc_rs::aead::{self, AES_128_GCM, AES_256_GCM, NONCE_LEN};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use aws_lc_rs::hkdf::{self, HKDF_SHA256, HKDF_SHA384, KeyType, Prk};
use culvert_codec::codec;
use rustls::{ConnectionTrafficSecrets, KeyLog};
use zeroize::Zeroizing;

use super::TlsError;
use super::key::Key;
use crate::Role;

/// Secret bytes. They are on the heap, so that moving their owner leaves no copy.
type Secret = Zeroizing<Vec<u8>>;

#[derive(Clone, Copy)]
enum CipherSuite {
    Aes128GcmSha256,
    Aes256GcmSha384,
}

impl CipherSuite {
    fn aead(self) -> &'static aead::Algorithm {
        match self {
            Self::Aes128GcmSha256 => &AES_128_GCM,
            Self::Aes256GcmSha384 => &AES_256_GCM,
        }
    }

    fn hkdf(self) -> hkdf::Algorithm {
        match self {
            Self::Aes128GcmSha256 => HKDF_SHA256,
            Self::Aes256GcmSha384 => HKDF_SHA384,
        }
    }
}

/// The current secret of one direction.
pub(super) struct TrafficSecret {
    suite: CipherSuite,
    secret: Secret,
}

impl TrafficSecret {
    /// Accepts `secret` only if it yields the key and IV that rustls has derived.
    fn new(secret: Secret, expected: &ConnectionTrafficSecrets) -> Result<Self, TlsError> {
        let (suite, key, iv) = match expected {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => {
                (CipherSuite::Aes128GcmSha256, key, iv)
            }
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => {
                (CipherSuite::Aes256GcmSha384, key, iv)
            }
            _ => return Err(TlsError::Unsupported),
        };
        let this = Self { suite, secret };
        let (our_key, our_iv) = this.key_and_iv()?;
        verify_slices_are_equal(&our_key, key.as_ref())
            .and(verify_slices_are_equal(&our_iv, iv.as_ref()))
            .map_err(|_| TlsError::Cipher)?;
        Ok(this)
    }

    /// The key of this secret, for the record numbered `sequence` and those after it.
    pub(super) fn key(&self, sequence: u64) -> Result<Key, TlsError> {
        let (key, iv) = self.key_and_iv()?;
        let iv = iv[..].try_into().map_err(|_| TlsError::Cipher)?;
        Key::new(self.suite.aead(), &key, iv, sequence)
    }

    /// Moves on to the next secret, wipes this one, and returns the new key.
    pub(super) fn update(&mut self) -> Result<Key, TlsError> {
        self.secret = self.expand_label(b"traffic upd", self.secret.len())?;
        self.key(0)
    }

    fn key_and_iv(&self) -> Result<(Secret, Secret), TlsError> {
        let key = self.expand_label(b"key", self.suite.aead().key_len())?;
        Ok((key, self.expand_label(b"iv", NONCE_LEN)?))
    }

    /// HKDF-Expand-Label with an empty context (RFC 8446, section 7.1).
    fn expand_label(&self, label: &[u8], len: usize) -> Result<Secret, TlsError> {
        const PREFIX: &[u8] = b"tls13 ";

        let (output_len, label_len) = (len as u16, (PREFIX.len() + label.len()) as u8);
        let info = [
            &output_len.to_be_bytes()[..],
            &[label_len],
            PREFIX,
            label,
            &[0],
        ];
        let mut output = Zeroizing::new(vec![0; len]);
        Prk::new_less_safe(self.suite.hkdf(), &self.secret)
            .expand(&info, OutputLen(len))
            .and_then(|okm| okm.fill(&mut output))
            .map_err(|_| TlsError::Cipher)?;
        Ok(output)
    }
}

struct OutputLen(usize);

impl KeyType for OutputLen {
    fn len(&self) -> usize {
        self.0
    }
}

/// Names one TLS session. Its two ends have the same value, and nobody else can learn or choose it,
/// since it is a digest of the exporter secret (RFC 8446, section 7.1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SessionId([u8; SHA256_OUTPUT_LEN]);

const EXPORTER_LABEL: &str = "EXPORTER_SECRET";

/// The key log of one handshake. It keeps the first traffic secret of each end, and writes nowhere.
#[derive(Default)]
pub(super) struct FirstSecrets(Mutex<[Option<Secret>; 2]>, OnceLock<SessionId>);

impl FirstSecrets {
    pub(super) fn session_id(&self) -> Option<SessionId> {
        self.1.get().copied()
    }

    /// Takes out the secret that `sender` seals with, and checks it against rustls's own key.
    pub(super) fn take(
        &self,
        sender: Role,
        (sequence, expected): (u64, ConnectionTrafficSecrets),
    ) -> Result<(u64, TrafficSecret), TlsError> {
        let secret = self.replace(sender, None).ok_or(TlsError::Unsupported)?;
        Ok((sequence, TrafficSecret::new(secret, &expected)?))
    }

    /// Wipes the secrets, which would otherwise outlive the first key update.
    pub(super) fn clear(&self) {
        self.replace(Role::Client, None);
        self.replace(Role::Server, None);
    }

    fn replace(&self, sender: Role, secret: Option<Secret>) -> Option<Secret> {
        let mut secrets = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut secrets[sender as usize], secret)
    }
}

impl KeyLog for FirstSecrets {
    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        if let Some(sender) = sender_of(label) {
            self.replace(sender, Some(secret.to_vec().into()));
        } else if label == EXPORTER_LABEL
            && let Ok(id) = digest(&SHA256, secret).as_ref().try_into()
        {
            let _ = self.1.set(SessionId(id));
        }
    }

    fn will_log(&self, label: &str) -> bool {
        sender_of(label).is_some() || label == EXPORTER_LABEL
    }
}

impl fmt::Debug for FirstSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FirstSecrets").finish_non_exhaustive()
    }
}

fn sender_of(label: &str) -> Option<Role> {
    match label {
        "CLIENT_TRAFFIC_SECRET_0" => Some(Role::Client),
        "SERVER_TRAFFIC_SECRET_0" => Some(Role::Server),
        _ => None,
    }
}

codec! { enum CipherSuite { Aes128GcmSha256, Aes256GcmSha384 } }

codec! {
    struct TrafficSecret { suite, secret } check |it| it.secret.len() == it.suite.hkdf().len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log() -> FirstSecrets {
        let log = FirstSecrets::default();
        log.log("CLIENT_TRAFFIC_SECRET_0", &[], &[77; 48]);
        log
    }

    #[test]
    fn a_secret_that_yields_another_key_is_refused() {
        let expected = ConnectionTrafficSecrets::Aes256Gcm {
            key: [1; 32].into(),
            iv: [2; NONCE_LEN].into(),
        };
        let taken = log().take(Role::Client, (0, expected));
        assert_eq!(taken.err(), Some(TlsError::Cipher));
    }

    #[test]
    fn the_key_log_prints_no_secret() {
        assert_eq!(format!("{:?}", log()), "FirstSecrets { .. }");
    }
}
