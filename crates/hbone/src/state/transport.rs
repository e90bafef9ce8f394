//! The state of a tunnel's own connection: its TLS records, and the bytes on either side of them.

use std::time::{Duration, Instant};

use culvert_proto::buffer::{BATCH, Buffer};
use culvert_proto::tls::{MAX_PLAINTEXT, MAX_RECORD, Records, TlsError};
use culvert_sys::TcpInfo;

use super::WriteBuffer;
use super::congestion::Congestion;
use super::receive_rate::ReceiveRate;
use super::send_rate::SendRate;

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

    pub(crate) send_rate: SendRate,
    pub(crate) receive_rate: ReceiveRate,
    /// The path's round trip, without its queues.
    pub(crate) min_rtt: Duration,
    pub(super) sending: Congestion,
    pub(super) receiving: Congestion,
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
            send_rate: SendRate::new(),
            receive_rate: ReceiveRate::new(),
            min_rtt: Duration::ZERO,
            sending: Congestion::default(),
            receiving: Congestion::default(),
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
    /// Nor does it wait for more than the link brings in a moment.
    pub(crate) fn low_water_for(&self, announced: usize) -> usize {
        let left = announced.saturating_sub(self.unread.len());
        match left.min(self.receive_rate.max_low_water()) {
            ..=MIN_LOW_WATER => 1,
            bytes => bytes.min(BATCH),
        }
    }

    pub(crate) fn set_round_trip(&mut self, info: &TcpInfo) {
        self.min_rtt = info.min_rtt;
        self.receive_rate.set_round_trip(info);
    }

    /// Notes whether a turn has left data waiting for the link.
    pub(crate) fn note_send_wait(&mut self, is_waiting: bool, now: Instant) {
        (self.sending).set_waiting(is_waiting && !self.send_rate.is_fast(), now);
    }

    /// Whether the last turn left data waiting for a link that is not fast.
    pub(crate) fn is_send_waiting(&self) -> bool {
        self.sending.is_waiting
    }

    /// Notes whether a turn has left a record or a frame waiting for its end.
    pub(crate) fn note_receive_wait(&mut self, is_waiting: bool, now: Instant) {
        (self.receiving).set_waiting(is_waiting && !self.receive_rate.is_fast(), now);
    }

    /// Whether data has mostly been waiting for the link, in either direction.
    pub(crate) fn is_congested(&self, now: Instant) -> bool {
        self.sending.is_congested(now) || self.receiving.is_congested(now)
    }

    /// Whether the next batch may be sent.
    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && !self.is_refused
    }
}
