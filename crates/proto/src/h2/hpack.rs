//! HPACK (RFC 7541): a full decoder, and an encoder that writes only plain literals.
//!
//! The one standalone crate rebuilds its Huffman table for every string and cannot stop part-way
//! through a block, so a peer could make it spend seconds on one. It checks this one in tests.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::{Violation, huffman};

/// The default of SETTINGS_HEADER_TABLE_SIZE, which we keep.
const MAX_TABLE_SIZE: usize = 4096;

/// What a field counts for beyond its name and value, in the table and in a header list.
const FIELD_OVERHEAD: usize = 32;

/// Starts a block by giving up the dynamic table, which then suits any size that the peer sets.
pub(super) const NO_TABLE: u8 = 0x20;

/// Appends a field that is neither indexed nor Huffman-coded.
pub(super) fn encode(name: &[u8], value: &[u8], block: &mut Vec<u8>) {
    block.push(0);
    for string in [name, value] {
        match string.len().checked_sub(0x7f) {
            None => block.push(string.len() as u8),
            Some(mut rest) => {
                block.push(0x7f);
                while rest >= 0x80 {
                    block.push(rest as u8 | 0x80);
                    rest >>= 7;
                }
                block.push(rest as u8);
            }
        }
        block.extend_from_slice(string);
    }
}

/// Decodes the header blocks of one direction of a connection, with a table of up to 4 KiB.
#[derive(Debug)]
pub struct Decoder {
    /// The dynamic table, newest first.
    table: VecDeque<(Vec<u8>, Vec<u8>)>,
    size: usize,
    capacity: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new()
    }
}

impl Decoder {
    pub(super) fn new() -> Self {
        Self {
            table: VecDeque::new(),
            size: 0,
            capacity: MAX_TABLE_SIZE,
        }
    }

    /// Gives each field of `block` to `field`, stopping as soon as the list passes `limit`.
    pub fn decode(
        &mut self,
        mut block: &[u8],
        limit: usize,
        mut field: impl FnMut(&[u8], &[u8]),
    ) -> Result<(), Violation> {
        let block = &mut block;
        let mut list_size = 0;
        let mut emit = |name: &[u8], value: &[u8]| {
            list_size += name.len() + value.len() + FIELD_OVERHEAD;
            if list_size > limit {
                return Err(Violation::HeadersTooLarge);
            }
            field(name, value);
            Ok(())
        };

        // Size updates may only lead a block.
        while let [0x20..0x40, ..] = block {
            self.capacity = integer(block, 5)?;
            if self.capacity > MAX_TABLE_SIZE {
                return Err(Violation::Compression);
            }
            self.evict();
        }

        while let Some(&first) = block.first() {
            match first {
                0x80.. => {
                    let (name, value) = self.get(integer(block, 7)?)?;
                    emit(name, value)?;
                }
                0x40.. => {
                    let name = self.name(block, 6)?.into_owned();
                    let value = string(block)?.into_owned();
                    emit(&name, &value)?;
                    self.size += name.len() + value.len() + FIELD_OVERHEAD;
                    self.table.push_front((name, value));
                    self.evict();
                }
                0x20.. => return Err(Violation::Compression),
                _ => emit(&self.name(block, 4)?, &string(block)?)?,
            }
        }
        Ok(())
    }

    fn name<'a, 'b: 'a>(
        &'a self,
        block: &mut &'b [u8],
        prefix: u32,
    ) -> Result<Cow<'a, [u8]>, Violation> {
        match integer(block, prefix)? {
            0 => string(block),
            index => Ok(self.get(index)?.0.into()),
        }
    }

    fn get(&self, index: usize) -> Result<(&[u8], &[u8]), Violation> {
        let index = index.checked_sub(1).ok_or(Violation::Compression)?;
        if let Some((name, value)) = STATIC_TABLE.get(index) {
            return Ok((name.as_bytes(), value.as_bytes()));
        }
        let (name, value) = self
            .table
            .get(index - STATIC_TABLE.len())
            .ok_or(Violation::Compression)?;
        Ok((name, value))
    }

    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some((name, value)) = self.table.pop_back()
        {
            self.size -= name.len() + value.len() + FIELD_OVERHEAD;
        }
    }
}

/// Reads an integer that starts in the low `prefix` bits of a byte, and takes at most five.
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

fn string<'a>(block: &mut &'a [u8]) -> Result<Cow<'a, [u8]>, Violation> {
    let is_coded = matches!(block.first(), Some(0x80..));
    let len = integer(block, 7)?;
    let bytes = block.split_off(..len).ok_or(Violation::Compression)?;
    match is_coded {
        true => huffman::decode(bytes)
            .map(Cow::Owned)
            .ok_or(Violation::Compression),
        false => Ok(bytes.into()),
    }
}

/// RFC 7541, appendix A.
#[rustfmt::skip]
const STATIC_TABLE: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"),
    (":path", "/index.html"), (":scheme", "http"), (":scheme", "https"), (":status", "200"),
    (":status", "204"), (":status", "206"), (":status", "304"), (":status", "400"),
    (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""),
    ("accept", ""), ("access-control-allow-origin", ""), ("age", ""), ("allow", ""),
    ("authorization", ""), ("cache-control", ""), ("content-disposition", ""),
    ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""),
    ("date", ""), ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""),
    ("if-match", ""), ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""),
    ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""), ("location", ""),
    ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""),
    ("vary", ""), ("via", ""), ("www-authenticate", ""),
];

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    type Fields = Vec<(Vec<u8>, Vec<u8>)>;

    fn decode(decoder: &mut Decoder, block: &[u8]) -> Result<Fields, Violation> {
        let mut fields = Vec::new();
        decoder.decode(block, 1 << 16, |name, value| {
            fields.push((name.to_vec(), value.to_vec()))
        })?;
        Ok(fields)
    }

    #[test]
    fn the_static_table_matches_another_decoder() {
        let block: Vec<u8> = (1..=61).map(|index| 0x80 | index).collect();
        let expected = loona_hpack::Decoder::new().decode(&block).unwrap();
        assert_eq!(decode(&mut Decoder::new(), &block).unwrap(), expected);
    }

    #[test]
    fn follows_another_encoder_through_evictions() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let (mut encoder, mut decoder) = (loona_hpack::Encoder::new(), Decoder::new());
        for _ in 0..500 {
            let mut field = || {
                let name = format!("x-{}", rng.random_range(0..60));
                (name.into_bytes(), vec![b'v'; rng.random_range(0..4) * 90])
            };
            let fields: Fields = (0..5).map(|_| field()).collect();
            let block = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
            assert_eq!(decode(&mut decoder, &block).unwrap(), fields);
            assert!(decoder.size <= MAX_TABLE_SIZE);
        }
    }

    #[test]
    fn another_decoder_reads_every_length_that_we_write() {
        for len in [0, 1, 126, 127, 128, 254, 255, 256, 16_510, 16_511, 20_000] {
            let (mut block, value) = (vec![NO_TABLE], vec![b'v'; len]);
            encode(b"name", &value, &mut block);
            let expected = vec![(b"name".to_vec(), value)];
            assert_eq!(
                loona_hpack::Decoder::new().decode(&block).unwrap(),
                expected
            );
            assert_eq!(decode(&mut Decoder::new(), &block).unwrap(), expected);
        }
    }

    #[test]
    fn refuses_bad_blocks() {
        for (why, block) in [
            ("index zero", &b"\x80"[..]),
            ("index past the table", b"\xbe"),
            ("a table above our limit", b"\x3f\xe2\x1f"),
            ("a size update after a field", b"\x82\x20"),
            ("an endless integer", b"\xff\x80\x80\x80\x80\x00"),
            ("a string past the end", b"\x00\x05ab"),
            ("a missing value", b"\x01"),
        ] {
            assert_eq!(
                decode(&mut Decoder::new(), block),
                Err(Violation::Compression),
                "{why}"
            );
        }
    }

    #[test]
    fn a_bomb_stops_at_the_limit() {
        let mut block = vec![];
        encode(b"big", &[b'v'; 4000], &mut block);
        block[0] = 0x40;
        block.extend([0xbe; 10_000]);

        let mut fields = 0;
        let result = Decoder::new().decode(&block, 1 << 16, |_, _| fields += 1);
        assert_eq!((result, fields), (Err(Violation::HeadersTooLarge), 16));
    }
}
