//! HdrHistogram's standard V2 encoding, in which histograms are kept and saved.

use std::io::{Read, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use hdrhistogram::serialization::{Deserializer, Serializer, V2Serializer};

type Hdr = hdrhistogram::Histogram<u64>;

const COMPRESSED_COOKIE: [u8; 4] = [0x1c, 0x84, 0x93, 0x14];
const PLAIN_COOKIE: [u8; 4] = [0x1c, 0x84, 0x93, 0x13];
const HEADER_LEN: usize = 40;
/// Every counter up to [`HIGHEST`] at nine bytes comes to less.
const MAX_LEN: u64 = 512 * 1024;
/// No run makes this many calls, and sums of such counts cannot overflow.
const MAX_COUNT: u64 = 1 << 50;

/// A histogram's counts in a few kilobytes. In JSON: base64 of the compressed V2 encoding.
///
/// The bytes are plain when packed here, which is cheap enough to do during a run, and stay
/// compressed when read from a file, so that a small file cannot claim much memory.
#[derive(Clone, Debug)]
pub struct Packed(Vec<u8>);

impl Packed {
    pub(crate) fn new(hdr: &Hdr) -> Self {
        let mut bytes = Vec::new();
        V2Serializer::new()
            .serialize(hdr, &mut bytes)
            .expect("counts are below 2^63, and a vector takes any write");
        Self(bytes)
    }

    /// Takes the form that is saved, so that saving it many times costs little.
    pub(crate) fn compress(&mut self) {
        if self.0.starts_with(&COMPRESSED_COOKIE) {
            return;
        }
        let mut deflater = ZlibEncoder::new(Vec::new(), Compression::default());
        let deflated = deflater.write_all(&self.0).and_then(|()| deflater.finish());
        let deflated = deflated.expect("a vector takes any write");
        let length = (deflated.len() as u32).to_be_bytes();
        self.0 = [&COMPRESSED_COOKIE, &length, &deflated[..]].concat();
    }

    pub(crate) fn decode(&self) -> Hdr {
        Deserializer::new()
            .deserialize(&mut self.0.as_slice())
            .expect("the bytes were encoded here, or checked when they were read")
    }

    /// Checks the sizes that the decoder would otherwise allocate on trust.
    fn check(bytes: &[u8]) -> Option<()> {
        let (length, deflated) = bytes
            .strip_prefix(&COMPRESSED_COOKIE)?
            .split_first_chunk()?;
        let deflated = deflated.get(..u32::from_be_bytes(*length) as usize)?;
        let mut plain = Vec::new();
        let mut inflater = ZlibDecoder::new(deflated).take(MAX_LEN);
        inflater.read_to_end(&mut plain).ok()?;
        let (header, counts) = plain.split_at_checked(HEADER_LEN)?;
        let number = |bytes: &[u8]| bytes.iter().fold(0, |n, &byte| n << 8 | u64::from(byte));
        let sound = header.starts_with(&PLAIN_COOKIE)
            && number(&header[4..8]) == counts.len() as u64
            && number(&header[12..16]) == u64::from(DIGITS)
            && number(&header[16..24]) == 1
            && number(&header[24..32]) <= 2 * HIGHEST
            && magnitude(counts)? <= 2 * MAX_COUNT;
        sound.then_some(())?;
        let hdr: Hdr = Deserializer::new().deserialize(&mut &*plain).ok()?;
        (hdr.len() <= MAX_COUNT).then_some(())
    }
}

/// The sum of all counts and runs of zeros, which the decoder adds up unchecked.
fn magnitude(counts: &[u8]) -> Option<u64> {
    let mut numbers = counts.split_inclusive(|&byte| byte < 0x80);
    numbers.try_fold(0, |sum: u64, bytes| {
        // Seven bits to a byte, the lowest first, and the very lowest is the sign.
        let bits = Some(bytes).filter(|bytes| bytes.len() <= 8)?.iter().rev();
        sum.checked_add(bits.fold(0, |n, &byte| n << 7 | u64::from(byte & 0x7f)) >> 1)
    })
}

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.decode() == other.decode()
    }
}

impl serde::Serialize for Packed {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut packed = self.clone();
        packed.compress();
        serializer.serialize_str(&STANDARD.encode(packed.0))
    }
}

impl<'de> serde::Deserialize<'de> for Packed {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?).ok();
        bytes
            .filter(|bytes| Self::check(bytes).is_some())
            .map(Self)
            .ok_or_else(|| serde::de::Error::custom("damaged HdrHistogram data"))
    }
}

/// Significant decimal digits: a value is stored to within 0.1%.
pub(crate) const DIGITS: u8 = 3;

/// Larger values are recorded as this: 52 days in nanoseconds. It bounds a histogram at 350 kB.
pub(crate) const HIGHEST: u64 = 1 << 52;
