//! Our own TLS 1.3 record layer (RFC 8446, sections 4.6, 5 and 6).
//!
//! It owns alerts, key updates and session tickets. `key` protects each record, and `key_schedule`
//! derives the keys.

use culvert_codec::codec;
use rustls::AlertDescription;

use super::TlsError;
use super::key::Key;
use super::key_schedule::TrafficSecret;
use super::record::{
    ALERT, APPLICATION_DATA, HANDSHAKE, MAX_PLAINTEXT, MAX_RECORDS_PER_KEY, first_record,
};
use crate::Role;
use crate::buffer::Buffer;

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

/// Records without data allowed in a row. Tickets and key updates honestly take a handful.
const MAX_IDLE_RECORDS: u8 = 32;

pub(super) struct NativeRecords {
    state: State,
    tx: Key,
    rx: Key,
}

/// All that the record layer knows, but for its keys and their sequence numbers.
struct State {
    role: Role,
    tx_secret: TrafficSecret,
    rx_secret: TrafficSecret,
    records_per_key: u64,
    /// The peer asked for a key update. Any number of requests is answered by one.
    update_requested: bool,
    message: Message,
    idle_records: u8,
    /// Why the peer's records were refused, if they were.
    last_alert: Option<AlertDescription>,
}

/// A record layer as plain data: traffic secrets, sequence numbers and a few flags.
///
/// It cannot be cloned, because two copies would seal different records with one nonce. The secrets
/// are wiped when it is dropped.
pub struct SavedRecords {
    state: State,
    tx_sequence: u64,
    rx_sequence: u64,
}

impl SavedRecords {
    /// The state at the end of a handshake. Each secret comes with the number of its next record.
    pub(super) fn new(
        role: Role,
        (tx_sequence, tx_secret): (u64, TrafficSecret),
        (rx_sequence, rx_secret): (u64, TrafficSecret),
        records_per_key: u64,
    ) -> Self {
        let state = State {
            role,
            tx_secret,
            rx_secret,
            records_per_key,
            update_requested: false,
            message: Message::default(),
            idle_records: 0,
            last_alert: None,
        };
        Self {
            state,
            tx_sequence,
            rx_sequence,
        }
    }
}

impl NativeRecords {
    pub(super) fn restore(saved: SavedRecords) -> Result<Self, TlsError> {
        Ok(Self {
            tx: saved.state.tx_secret.key(saved.tx_sequence)?,
            rx: saved.state.rx_secret.key(saved.rx_sequence)?,
            state: saved.state,
        })
    }

    pub(super) fn save(self) -> SavedRecords {
        SavedRecords {
            state: self.state,
            tx_sequence: self.tx.sequence(),
            rx_sequence: self.rx.sequence(),
        }
    }

    fn open_all(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        let mut used = 0;
        while let Some(record) = first_record(&wire[used..])? {
            used += record.len();
            let (kind, content) = self.rx.open(record, plain.spare())?;
            if kind != HANDSHAKE && self.state.message.is_unfinished() {
                return Err(TlsError::Unexpected);
            }

            match (kind, content) {
                (APPLICATION_DATA, [_, ..]) => {
                    let len = content.len();
                    plain.advance(len);
                    self.state.idle_records = 0;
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

            self.state.idle_records += 1;
            if self.state.idle_records > MAX_IDLE_RECORDS {
                return Err(TlsError::NoProgress);
            }
        }
        Ok(used)
    }

    /// Reads one record's worth of handshake messages, which may begin and end anywhere.
    fn read_handshake(&mut self, mut content: &[u8]) -> Result<(), TlsError> {
        while let Some((&byte, rest)) = content.split_first() {
            let is_client = self.state.role == Role::Client;
            self.state.message = match (self.state.message, byte) {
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

                (Message::KeyUpdate, 2..) => return Err(TlsError::IllegalParameter),
                // What follows a key update must come under the new key.
                (Message::KeyUpdate, _) if !rest.is_empty() => return Err(TlsError::Unexpected),
                (Message::KeyUpdate, requested) => {
                    self.state.update_requested |= requested == 1;
                    self.rx = self.state.rx_secret.update()?;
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
        self.tx = self.state.tx_secret.update()?;
        self.state.update_requested = false;
        Ok(())
    }

    pub(super) fn open(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        self.open_all(wire, plain).inspect_err(|error| {
            self.state.last_alert = Some(match error {
                TlsError::Closed | TlsError::Alert(_) => AlertDescription::CloseNotify,
                TlsError::Oversized => AlertDescription::RecordOverflow,
                TlsError::Forged => AlertDescription::BadRecordMac,
                TlsError::Malformed => AlertDescription::DecodeError,
                TlsError::IllegalParameter => AlertDescription::IllegalParameter,
                TlsError::Unexpected | TlsError::NoProgress => AlertDescription::UnexpectedMessage,
                _ => AlertDescription::InternalError,
            });
        })
    }

    pub(super) fn seal(&mut self, plain: &[u8], wire: &mut Buffer) -> Result<(), TlsError> {
        for content in plain.chunks(MAX_PLAINTEXT) {
            if self.state.update_requested || self.tx.sequence() >= self.state.records_per_key {
                self.update_key(wire)?;
            }
            self.tx.seal(APPLICATION_DATA, content, wire)?;
        }
        Ok(())
    }

    pub(super) fn close(&mut self, wire: &mut Buffer) {
        let alert = (self.state.last_alert).unwrap_or(AlertDescription::CloseNotify);
        let level = if alert == AlertDescription::CloseNotify {
            1
        } else {
            2
        };
        // Without the alert, the peer sees a truncated connection: the right reading.
        let _ = self.tx.seal(ALERT, &[level, alert.into()], wire);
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

codec! { struct SavedRecords { state, tx_sequence, rx_sequence } }

// An alert is chosen only as the connection ends, and such a connection is not saved.
codec! {
    struct State {
        role, tx_secret, rx_secret, records_per_key, update_requested, message, idle_records,
    } skip { last_alert } check |it| {
        (1..=MAX_RECORDS_PER_KEY).contains(&it.records_per_key) && it.idle_records <= MAX_IDLE_RECORDS
    }
}

codec! {
    enum Message { Header { bytes, len }, Ticket { left }, KeyUpdate } check |it| {
        !matches!(it, Self::Header { len: 4.., .. } | Self::Ticket { left: 0 })
    }
}
