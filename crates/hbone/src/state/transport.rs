//! The state of a tunnel's own connection: its TLS records, and the bytes on either side of them.

use culvert_proto::buffer::{BATCH, Buffer};
use culvert_proto::tls::{MAX_PLAINTEXT, MAX_RECORD, Records, TlsError};

use super::WriteBuffer;

/// Less than this usually arrives in one piece, and is not worth two system calls to wait for.
const MIN_LOW_WATER: usize = 64 * 1024;

pub(crate) struct TransportState {
    pub(crate) records: Records,
    /// The start of a record whose end has not arrived.
    pub(crate) unread: Vec<u8>,
    /// What the socket did not take of the last batch. No other is made until this has gone.
    pub(crate) unsent: WriteBuffer,
    /// The bytes that the socket gathers before it wakes us.
    pub(crate) low_water: usize,
    pub(crate) is_shut_down: bool,
    /// Whether the peer has sent any data, and so has accepted the handshake.
    pub(crate) is_accepted: bool,
    /// The peer hung up before that. Nothing more is written, and reading will tell why.
    pub(crate) is_refused: bool,
}

impl TransportState {
    /// `unread` is what the peer sent after its last handshake record.
    pub(crate) fn new(records: Records, unread: Vec<u8>) -> Self {
        Self {
            records,
            unread,
            unsent: WriteBuffer::default(),
            low_water: 1,
            is_shut_down: false,
            is_accepted: false,
            is_refused: false,
        }
    }

    /// Decrypts `batch`, which must start with [`Self::unread`], and keeps any partial record.
    ///
    /// After an error, `batch` holds what arrived before it.
    pub(crate) fn open(&mut self, batch: &mut Buffer) -> Result<(), TlsError> {
        let unread = batch.convert(MAX_RECORD, |wire, plain| self.records.open(wire, plain))?;
        if unread != self.unread {
            self.unread = unread.to_vec();
        }
        self.is_accepted |= !batch.is_empty();
        Ok(())
    }

    /// Encrypts `batch`.
    pub(crate) fn seal(&mut self, batch: &mut Buffer) -> Result<(), TlsError> {
        let seal =
            |plain: &[u8], wire: &mut Buffer| self.records.seal(plain, wire).map(|()| plain.len());
        batch.convert(MAX_PLAINTEXT, seal).map(drop)
    }

    /// Encrypts `batch`, and appends the alert that ends the connection.
    pub(crate) fn seal_last(&mut self, batch: &mut Buffer) {
        if self.seal(batch).is_ok() {
            self.records.close(batch);
        }
        self.unread = Vec::new();
    }

    /// The low-water mark at which `announced` bytes of plaintext can have arrived, if that is many.
    ///
    /// A large frame comes in many packets, and a turn for each costs a wake-up, a read and a
    /// write. Records are longer than their plaintext, so this never waits past the frame's end.
    pub(crate) fn low_water_for(&self, announced: usize) -> usize {
        match announced.saturating_sub(self.unread.len()) {
            ..=MIN_LOW_WATER => 1,
            bytes => bytes.min(BATCH),
        }
    }

    /// Whether the next batch may be sent.
    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && !self.is_refused
    }
}
