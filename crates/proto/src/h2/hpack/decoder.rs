//! Reads header blocks.

use std::ops::Range;

use culvert_codec::codec;

use super::encoder::Indexing;
use super::huffman;
use super::table::{DEFAULT_SIZE, Table, field_size};
use crate::h2::violation::Violation;

/// Decodes the header blocks of one direction of a connection.
#[derive(Clone, Debug)]
pub struct Decoder {
    table: Table,
    max_table_size: usize,
}

/// Where a name or a value is.
enum Text<'a> {
    InBlock(&'a [u8]),
    InScratch(Range<usize>),
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new()
    }
}

impl Decoder {
    /// Makes a decoder whose table has the default limit of 4 KiB.
    pub fn new() -> Self {
        Self::with_max_table_size(DEFAULT_SIZE)
    }

    /// Makes a decoder that lets the encoder raise its table from 4 KiB to `max_table_size`.
    pub fn with_max_table_size(max_table_size: usize) -> Self {
        Self {
            table: Table::new(),
            max_table_size,
        }
    }

    /// The memory that its table takes.
    pub fn allocated(&self) -> usize {
        self.table.allocated()
    }

    /// Gives each field of `block` to `field`, stopping as soon as the list passes `limit`.
    pub fn decode(
        &mut self,
        block: &[u8],
        limit: usize,
        mut field: impl FnMut(&[u8], &[u8]),
    ) -> Result<(), Violation> {
        self.decode_with_indexing(block, limit, |name, value, _| field(name, value))
    }

    /// Like [`Self::decode`], for an intermediary, which must pass on [`Indexing::Never`].
    pub fn decode_with_indexing(
        &mut self,
        mut block: &[u8],
        limit: usize,
        mut field: impl FnMut(&[u8], &[u8], Indexing),
    ) -> Result<(), Violation> {
        let block = &mut block;
        let mut list_size = 0;
        let mut emit = |name: &[u8], value: &[u8], indexing| {
            list_size += field_size(name, value);
            if list_size > limit {
                return Err(Violation::HeadersTooLarge);
            }
            field(name, value, indexing);
            Ok(())
        };

        // Size updates may only lead a block.
        while let [0x20..0x40, ..] = block {
            let capacity = integer(block, 5)?;
            if capacity > self.max_table_size {
                return Err(Violation::Compression);
            }
            self.table.set_capacity(capacity);
        }

        let mut scratch = Vec::new();
        while let Some(&first) = block.first() {
            match first {
                0x80.. => {
                    let (name, value) = self.get(integer(block, 7)?)?;
                    emit(name, value, Indexing::Allowed)?;
                }
                0x40.. => {
                    let (name, value) = self.literal(block, 6, &mut scratch)?;
                    emit(name, value, Indexing::Allowed)?;
                    self.table.insert(name, value);
                }
                0x20.. => return Err(Violation::Compression),
                _ => {
                    let (name, value) = self.literal(block, 4, &mut scratch)?;
                    match first {
                        0x10.. => emit(name, value, Indexing::Never)?,
                        _ => emit(name, value, Indexing::Allowed)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Reads a literal field. An indexed name is copied, since the field may evict its entry.
    fn literal<'a, 'b: 'a>(
        &self,
        block: &mut &'b [u8],
        prefix: u32,
        scratch: &'a mut Vec<u8>,
    ) -> Result<(&'a [u8], &'a [u8]), Violation> {
        scratch.clear();
        // Enough for most fields, so that one allocation serves a block.
        scratch.reserve(256);
        let name = match integer(block, prefix)? {
            0 => string(block, scratch)?,
            index => {
                scratch.extend_from_slice(self.get(index)?.0);
                Text::InScratch(0..scratch.len())
            }
        };
        let value = string(block, scratch)?;
        let bytes = |text| match text {
            Text::InBlock(bytes) => bytes,
            Text::InScratch(range) => &scratch[range],
        };
        Ok((bytes(name), bytes(value)))
    }

    #[inline]
    fn get(&self, index: usize) -> Result<(&[u8], &[u8]), Violation> {
        self.table.get(index).ok_or(Violation::Compression)
    }
}

/// Reads an integer that starts in the low `prefix` bits of a byte, and takes at most five.
#[inline]
fn integer(block: &mut &[u8], prefix: u32) -> Result<usize, Violation> {
    let mut next = || {
        block
            .split_off_first()
            .map(|&b| usize::from(b))
            .ok_or(Violation::Compression)
    };
    let mask = (1 << prefix) - 1;
    let mut value = next()? & mask;
    if value < mask {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Violation::Compression)
}

fn string<'a>(block: &mut &'a [u8], scratch: &mut Vec<u8>) -> Result<Text<'a>, Violation> {
    let is_coded = matches!(block.first(), Some(0x80..));
    let len = integer(block, 7)?;
    let bytes = block.split_off(..len).ok_or(Violation::Compression)?;
    if !is_coded {
        return Ok(Text::InBlock(bytes));
    }
    let start = scratch.len();
    huffman::decode(bytes, scratch).ok_or(Violation::Compression)?;
    Ok(Text::InScratch(start..scratch.len()))
}

codec! {
    struct Decoder { table, max_table_size } check |it| {
        it.max_table_size <= 1 << 20 && it.table.capacity() <= it.max_table_size.max(DEFAULT_SIZE)
    }
}
