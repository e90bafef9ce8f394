//! Seals and opens single records with AES-GCM (RFC 8446, sections 5.2 and 5.3).

use aws_lc_rs::aead::{Aad, Algorithm, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::TlsError;
use super::record::{APPLICATION_DATA, HEADER_LEN, MAX_PLAINTEXT};
use crate::buffer::Buffer;

const TAG_LEN: usize = 16;

/// The key of one direction, and the number of its next record.
pub(super) struct Key {
    aead: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

impl Key {
    pub(super) fn new(
        algorithm: &'static Algorithm,
        key: &[u8],
        iv: [u8; NONCE_LEN],
        sequence: u64,
    ) -> Result<Self, TlsError> {
        let key = UnboundKey::new(algorithm, key).map_err(|_| TlsError::Cipher)?;
        Ok(Self {
            aead: LessSafeKey::new(key),
            iv,
            sequence,
        })
    }

    pub(super) fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Appends one record to `wire`.
    pub(super) fn seal(
        &mut self,
        kind: u8,
        content: &[u8],
        wire: &mut Buffer,
    ) -> Result<(), TlsError> {
        let len = content.len() + 1 + TAG_LEN;
        let [high, low] = u16::try_from(len)
            .map_err(|_| TlsError::Oversized)?
            .to_be_bytes();
        let header = [APPLICATION_DATA, 3, 3, high, low];

        let (head, body) = wire.spare()[..HEADER_LEN + len].split_at_mut(HEADER_LEN);
        head.copy_from_slice(&header);
        let (ciphertext, trailer) = body.split_at_mut(content.len());
        let nonce = self.next_nonce()?;
        self.aead
            .seal_out_of_place_scatter(
                nonce,
                Aad::from(header),
                content,
                ciphertext,
                &[kind],
                trailer,
            )
            .map_err(|_| TlsError::Cipher)?;
        wire.advance(HEADER_LEN + len);
        Ok(())
    }

    /// Decrypts one record into the start of `out`, and returns its type and content.
    pub(super) fn open<'a>(
        &mut self,
        record: &[u8],
        out: &'a mut [u8],
    ) -> Result<(u8, &'a [u8]), TlsError> {
        let (header, body) = record.split_at(HEADER_LEN);
        if header[0] != APPLICATION_DATA {
            return Err(TlsError::Unexpected);
        }
        let (ciphertext, tag) = body.split_last_chunk::<TAG_LEN>().ok_or(TlsError::Forged)?;
        if ciphertext.len() > MAX_PLAINTEXT + 1 {
            return Err(TlsError::Oversized);
        }

        let inner = &mut out[..ciphertext.len()];
        let nonce = self.next_nonce()?;
        self.aead
            .open_separate_gather(nonce, Aad::from(header), ciphertext, tag, inner)
            .map_err(|_| TlsError::Forged)?;

        // The type is the last byte that is not padding.
        let end = inner
            .iter()
            .rposition(|&byte| byte != 0)
            .ok_or(TlsError::Unexpected)?;
        Ok((inner[end], &inner[..end]))
    }

    /// The only source of nonces, so none is used twice.
    fn next_nonce(&mut self) -> Result<Nonce, TlsError> {
        let mut nonce = self.iv;
        for (byte, count) in nonce[NONCE_LEN - 8..]
            .iter_mut()
            .zip(self.sequence.to_be_bytes())
        {
            *byte ^= count;
        }
        self.sequence = self.sequence.checked_add(1).ok_or(TlsError::Cipher)?;
        Ok(Nonce::assume_unique_for_key(nonce))
    }
}
