//! Our own TLS 1.3 record layer (RFC 8446, sections 4.6, 5 and 6).
//!
//! rustls derives every key and aws-lc-rs does every cipher operation. This file owns sequence
//! numbers, padding, lengths, alerts, and the two messages that may follow a handshake.

use aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, ConnectionTrafficSecrets, ExtractedSecrets};

use super::{HEADER_LEN, MAX_PLAINTEXT, Records, TlsError, first_record};
use crate::buffer::Buffer;

const TAG_LEN: usize = 16;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

/// Records without data allowed in a row. Tickets and key updates honestly take a handful.
const MAX_IDLE_RECORDS: u8 = 32;

pub(super) struct Native {
    schedule: KeySchedule,
    tx: Key,
    rx: Key,
    records_per_key: u64,
    /// The peer asked for a key update. Any number of requests is answered by one.
    update_requested: bool,
    message: Message,
    idle_records: u8,
    last_alert: AlertDescription,
}

impl Native {
    pub(super) fn new(
        secrets: ExtractedSecrets,
        schedule: KeySchedule,
        records_per_key: u64,
    ) -> Result<Self, TlsError> {
        Ok(Self {
            schedule,
            tx: Key::new(secrets.tx)?,
            rx: Key::new(secrets.rx)?,
            records_per_key,
            update_requested: false,
            message: Message::default(),
            idle_records: 0,
            last_alert: AlertDescription::CloseNotify,
        })
    }

    fn open_all(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        let mut used = 0;
        while let Some(record) = first_record(&wire[used..])? {
            used += record.len();
            let (kind, content) = self.rx.open(record, plain.spare())?;
            if kind != HANDSHAKE && self.message.is_unfinished() {
                return Err(TlsError::Unexpected);
            }

            match (kind, content) {
                (APPLICATION_DATA, [_, ..]) => {
                    let len = content.len();
                    plain.advance(len);
                    self.idle_records = 0;
                    continue;
                }
                (APPLICATION_DATA, []) => {}
                (HANDSHAKE, [_, ..]) => self.read_handshake(content)?,
                (ALERT, &[_level, description]) => match AlertDescription::from(description) {
                    AlertDescription::CloseNotify => return Err(TlsError::Closed),
                    AlertDescription::UserCanceled => {}
                    fatal => return Err(TlsError::Alert(fatal)),
                },
                (ALERT, [_, ..]) => return Err(TlsError::Malformed),
                _ => return Err(TlsError::Unexpected),
            }

            self.idle_records += 1;
            if self.idle_records > MAX_IDLE_RECORDS {
                return Err(TlsError::NoProgress);
            }
        }
        Ok(used)
    }

    /// Reads one record's worth of handshake messages, which may begin and end anywhere.
    fn read_handshake(&mut self, mut content: &[u8]) -> Result<(), TlsError> {
        while let Some((&byte, rest)) = content.split_first() {
            let is_client = matches!(self.schedule, KeySchedule::Client(_));
            self.message = match (self.message, byte) {
                (
                    Message::Header {
                        bytes,
                        len: len @ ..3,
                    },
                    _,
                ) => {
                    let mut bytes = bytes;
                    bytes[len] = byte;
                    Message::Header {
                        bytes,
                        len: len + 1,
                    }
                }
                (
                    Message::Header {
                        bytes: [KEY_UPDATE, 0, 0],
                        ..
                    },
                    1,
                ) => Message::KeyUpdate,
                (
                    Message::Header {
                        bytes: [NEW_SESSION_TICKET, high, middle],
                        ..
                    },
                    low,
                ) if is_client => match u32::from_be_bytes([0, high, middle, low]) {
                    0 => return Err(TlsError::Malformed),
                    left => Message::Ticket { left },
                },
                (
                    Message::Header {
                        bytes: [KEY_UPDATE, ..],
                        ..
                    },
                    _,
                ) => {
                    return Err(TlsError::Malformed);
                }
                (Message::Header { .. }, _) => return Err(TlsError::Unexpected),

                (Message::Ticket { left: 1 }, _) => Message::default(),
                (Message::Ticket { left }, _) => Message::Ticket { left: left - 1 },

                (Message::KeyUpdate, 2..) => return Err(TlsError::Malformed),
                // What follows a key update must come under the new key.
                (Message::KeyUpdate, _) if !rest.is_empty() => return Err(TlsError::Unexpected),
                (Message::KeyUpdate, requested) => {
                    self.update_requested |= requested == 1;
                    self.rx = Key::new(self.schedule.next_rx()?)?;
                    Message::default()
                }
            };
            content = rest;
        }
        Ok(())
    }

    fn update_key(&mut self, wire: &mut Buffer) -> Result<(), TlsError> {
        const UPDATE_NOT_REQUESTED: [u8; 5] = [KEY_UPDATE, 0, 0, 1, 0];
        self.tx.seal(HANDSHAKE, &UPDATE_NOT_REQUESTED, wire)?;
        self.tx = Key::new(self.schedule.next_tx()?)?;
        self.update_requested = false;
        Ok(())
    }
}

impl Records for Native {
    fn open(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        self.open_all(wire, plain).inspect_err(|error| {
            self.last_alert = match error {
                TlsError::Closed | TlsError::Alert(_) => AlertDescription::CloseNotify,
                TlsError::Oversized => AlertDescription::RecordOverflow,
                TlsError::Forged => AlertDescription::BadRecordMac,
                TlsError::Malformed => AlertDescription::DecodeError,
                TlsError::Unexpected | TlsError::NoProgress => AlertDescription::UnexpectedMessage,
                _ => AlertDescription::InternalError,
            };
        })
    }

    fn seal(&mut self, plain: &[u8], wire: &mut Buffer) -> Result<(), TlsError> {
        for content in plain.chunks(MAX_PLAINTEXT) {
            if self.update_requested || self.tx.sequence >= self.records_per_key {
                self.update_key(wire)?;
            }
            self.tx.seal(APPLICATION_DATA, content, wire)?;
        }
        Ok(())
    }

    fn close(&mut self, wire: &mut Buffer) {
        let level = if self.last_alert == AlertDescription::CloseNotify {
            1
        } else {
            2
        };
        // Without the alert, the peer sees a truncated connection: the right reading.
        let _ = self.tx.seal(ALERT, &[level, self.last_alert.into()], wire);
    }
}

/// How far into a handshake message the peer has got.
#[derive(Clone, Copy)]
enum Message {
    /// The first `len` of the four header bytes have arrived.
    Header { bytes: [u8; 3], len: usize },
    /// Inside a session ticket. Tunnels are never resumed, so tickets are passed over.
    Ticket { left: u32 },
    /// Before the one byte of a key update's body.
    KeyUpdate,
}

impl Message {
    fn is_unfinished(self) -> bool {
        !matches!(self, Self::Header { len: 0, .. })
    }
}

impl Default for Message {
    fn default() -> Self {
        Self::Header {
            bytes: [0; 3],
            len: 0,
        }
    }
}

/// The part of a rustls connection that derives the next keys.
pub(super) enum KeySchedule {
    Client(KernelConnection<ClientConnectionData>),
    Server(KernelConnection<ServerConnectionData>),
}

impl KeySchedule {
    fn next_tx(&mut self) -> Result<(u64, ConnectionTrafficSecrets), rustls::Error> {
        match self {
            Self::Client(connection) => connection.update_tx_secret(),
            Self::Server(connection) => connection.update_tx_secret(),
        }
    }

    fn next_rx(&mut self) -> Result<(u64, ConnectionTrafficSecrets), rustls::Error> {
        match self {
            Self::Client(connection) => connection.update_rx_secret(),
            Self::Server(connection) => connection.update_rx_secret(),
        }
    }
}

/// The key of one direction, and the number of its next record.
pub(super) struct Key {
    aead: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

impl Key {
    pub(super) fn new(
        (sequence, secrets): (u64, ConnectionTrafficSecrets),
    ) -> Result<Self, TlsError> {
        let (algorithm, key, iv) = match &secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&AES_256_GCM, key, iv),
            _ => return Err(TlsError::Unsupported),
        };
        let key = UnboundKey::new(algorithm, key.as_ref()).map_err(|_| TlsError::Cipher)?;
        let iv = iv.as_ref().try_into().map_err(|_| TlsError::Cipher)?;
        Ok(Self {
            aead: LessSafeKey::new(key),
            iv,
            sequence,
        })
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
    fn open<'a>(&mut self, record: &[u8], out: &'a mut [u8]) -> Result<(u8, &'a [u8]), TlsError> {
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
