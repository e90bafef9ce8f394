//! Writes header blocks. Nothing is Huffman-coded, which would cost both ends more than it saves.

use culvert_codec::codec;

use super::table::{DEFAULT_SIZE, Static, Table, field_size, find_static};

/// Starts a block by giving up the dynamic table, which then suits any size that the peer sets.
pub(crate) const NO_TABLE: u8 = 0x20;

/// Whether fields may enter a dynamic table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexing {
    /// The encoder chooses.
    Allowed,
    /// Not here, and not at any later hop (RFC 7541, section 7.1.3).
    Never,
}

/// Appends a field that neither needs nor changes a dynamic table.
pub(crate) fn encode(name: &[u8], value: &[u8], block: &mut Vec<u8>) {
    literal(0x00, 4, 0, name, value, block);
}

/// Encodes the header blocks of one direction of a connection, with a table of up to 4 KiB.
#[derive(Clone, Debug)]
pub struct Encoder {
    table: Table,
    /// The smallest size that the table has had since the last block, if it has changed.
    smallest_size: Option<usize>,
}

impl Default for Encoder {
    fn default() -> Self {
        Self::new()
    }
}

impl Encoder {
    /// Makes an encoder for a peer that has not limited the table yet.
    pub fn new() -> Self {
        Self {
            table: Table::new(),
            smallest_size: None,
        }
    }

    /// Follows the peer's SETTINGS_HEADER_TABLE_SIZE.
    pub fn set_max_table_size(&mut self, size: usize) {
        let size = size.min(DEFAULT_SIZE);
        if size != self.table.capacity() {
            self.table.set_capacity(size);
            self.smallest_size = Some(self.smallest_size.map_or(size, |it| it.min(size)));
        }
    }

    /// Appends what must come before the first field of a block.
    pub fn start_block(&mut self, block: &mut Vec<u8>) {
        if let Some(smallest) = self.smallest_size.take() {
            integer(0x20, 5, smallest, block);
            if smallest < self.table.capacity() {
                integer(0x20, 5, self.table.capacity(), block);
            }
        }
    }

    /// Appends a field, whose name must be in lower case.
    pub fn encode(&mut self, name: &[u8], value: &[u8], indexing: Indexing, block: &mut Vec<u8>) {
        let name_index = match find_static(name, value) {
            Static::Field(index) if indexing == Indexing::Allowed => {
                return integer(0x80, 7, index, block);
            }
            Static::Field(index) | Static::Name(index) => index,
        };
        if indexing == Indexing::Never {
            literal(0x10, 4, name_index, name, value, block);
        } else if field_size(name, value) > self.table.capacity() / 4 || is_left_out(name, value) {
            literal(0x00, 4, name_index, name, value, block);
        } else if let Some(index) = self.table.find(name, value) {
            integer(0x80, 7, index, block);
        } else {
            literal(0x40, 6, name_index, name, value, block);
            self.table.insert(name, value);
        }
    }
}

/// Whether a field stays out of the table: because it seldom repeats, and would only evict those
/// that do, or because the size of later blocks would help to guess it (RFC 7541, section 7.1).
fn is_left_out(name: &[u8], value: &[u8]) -> bool {
    if name == b":path" {
        return value.contains(&b'?');
    }
    matches!(
        name,
        b"content-length"
            | b"etag"
            | b"grpc-timeout"
            | b"location"
            | b"traceparent"
            | b"x-b3-spanid"
            | b"x-b3-traceid"
            | b"x-request-id"
            | b"authorization"
            | b"cookie"
            | b"proxy-authorization"
            | b"set-cookie"
    )
}

fn literal(kind: u8, prefix: u32, index: usize, name: &[u8], value: &[u8], block: &mut Vec<u8>) {
    integer(kind, prefix, index, block);
    if index == 0 {
        string(name, block);
    }
    string(value, block);
}

fn string(bytes: &[u8], block: &mut Vec<u8>) {
    integer(0, 7, bytes.len(), block);
    block.extend_from_slice(bytes);
}

/// Appends an integer that starts in the low `prefix` bits of a byte, whose others are `high`.
fn integer(high: u8, prefix: u32, value: usize, block: &mut Vec<u8>) {
    let mask = (1 << prefix) - 1;
    block.push(high | value.min(mask) as u8);
    if let Some(mut rest) = value.checked_sub(mask) {
        while rest >= 0x80 {
            block.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        block.push(rest as u8);
    }
}

codec! {
    struct Encoder { table, smallest_size } check |it| {
        it.table.capacity() <= DEFAULT_SIZE && it.smallest_size <= Some(it.table.capacity())
    }
}
