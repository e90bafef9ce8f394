//! The record layer of an established connection, whichever implementation it is.

use super::native::NativeRecords;
use super::unbuffered::RustlsRecords;
use super::{SavedRecords, TlsError};
use crate::buffer::Buffer;

/// An implementation of TLS 1.3 records. The handshake is rustls's in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecordLayer {
    /// Our own, which neither allocates nor copies.
    #[default]
    Native,
    /// rustls's own: slower in bulk, and audited.
    Rustls,
}

/// Protects the records of an established connection.
pub struct Records(pub(super) Layer);

pub(super) enum Layer {
    Native(Box<NativeRecords>),
    Rustls(Box<RustlsRecords>),
}

impl Records {
    /// Whether [`Self::save`] would succeed.
    pub fn can_save(&self) -> bool {
        matches!(self.0, Layer::Native(_))
    }

    /// Turns the record layer into plain data. rustls's cannot be, and is given back.
    pub fn save(self) -> Result<SavedRecords, Self> {
        match self.0 {
            Layer::Native(records) => Ok(records.save()),
            Layer::Rustls(_) => Err(self),
        }
    }

    /// Derives the keys of a saved record layer, and goes on where it stopped.
    pub fn restore(saved: SavedRecords) -> Result<Self, TlsError> {
        Ok(Self(Layer::Native(NativeRecords::restore(saved)?.into())))
    }

    /// Appends the data of each whole record in `wire` to `plain`, and returns the bytes used.
    ///
    /// `plain` needs as much room as `wire` is long. After an error, it holds the authentic data
    /// that came before, and only [`Self::close`] may be called.
    pub fn open(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        match &mut self.0 {
            Layer::Native(records) => records.open(wire, plain),
            Layer::Rustls(records) => records.open(wire, plain),
        }
    }

    /// Appends `plain`, which is at most a batch, to `wire` as records, with any key update due.
    pub fn seal(&mut self, plain: &[u8], wire: &mut Buffer) -> Result<(), TlsError> {
        match &mut self.0 {
            Layer::Native(records) => records.seal(plain, wire),
            Layer::Rustls(records) => records.seal(plain, wire),
        }
    }

    /// Appends the last record to `wire`: the alert for what [`Self::open`] refused, or else
    /// `close_notify`.
    pub fn close(&mut self, wire: &mut Buffer) {
        match &mut self.0 {
            Layer::Native(records) => records.close(wire),
            Layer::Rustls(records) => records.close(wire),
        }
    }
}
