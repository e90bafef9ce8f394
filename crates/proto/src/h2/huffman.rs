//! The Huffman decoder of HPACK (RFC 7541, section 5.2 and appendix B).
//!
//! The code is canonical, so the length of each symbol's code determines all of it.

const EOS: u16 = 256;
const MAX_LEN: usize = 30;

#[rustfmt::skip]
const CODE_LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28,
    28, 28, 28, 28, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 28,
     6, 10, 10, 12, 13,  6,  8, 11, 10, 10,  8, 11,  8,  6,  6,  6,
     5,  5,  5,  6,  6,  6,  6,  6,  6,  6,  7,  8, 15,  6, 12, 10,
    13,  6,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,
     7,  7,  7,  7,  7,  7,  7,  7,  8,  7,  8, 13, 19, 13, 14,  6,
    15,  5,  6,  5,  6,  5,  6,  6,  6,  5,  7,  7,  6,  6,  6,  5,
     6,  7,  6,  5,  5,  6,  7,  7,  7,  7,  7, 15, 11, 14, 13, 28,
    20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23,
    24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24,
    22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23,
    21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25,
    19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27,
    20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23,
    26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26,
    30,
];

/// For each length, how many codes have it; and the symbols in the order of their codes.
static TABLE: ([u32; MAX_LEN + 1], [u16; 257]) = {
    let (mut counts, mut symbols) = ([0; MAX_LEN + 1], [0; 257]);
    let (mut len, mut next) = (1, 0);
    while len <= MAX_LEN {
        let mut symbol = 0;
        while symbol < CODE_LENGTHS.len() {
            if CODE_LENGTHS[symbol] as usize == len {
                counts[len] += 1;
                symbols[next] = symbol as u16;
                next += 1;
            }
            symbol += 1;
        }
        len += 1;
    }
    (counts, symbols)
};

/// Decodes `coded`, or returns `None` if it holds EOS or ends in anything but up to seven ones.
pub(super) fn decode(coded: &[u8]) -> Option<Vec<u8>> {
    let (counts, symbols) = &TABLE;
    let mut decoded = Vec::with_capacity(coded.len() * 8 / 5);
    // The bits read since the last symbol, and their number; the first code of that length, and
    // its place in `symbols`. The code is complete, so `len` cannot pass `MAX_LEN`.
    let (mut code, mut len, mut first, mut place) = (0u32, 0, 0, 0);
    for byte in coded {
        for shift in (0..8).rev() {
            code = code << 1 | u32::from(byte >> shift & 1);
            first = (first + counts[len]) << 1;
            place += counts[len];
            len += 1;
            if code - first < counts[len] {
                match symbols[(place + code - first) as usize] {
                    EOS => return None,
                    symbol => decoded.push(symbol as u8),
                }
                (code, len, first, place) = (0, 0, 0, 0);
            }
        }
    }
    (len < 8 && code == (1 << len) - 1).then_some(decoded)
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_code_is_complete() {
        let space: u64 = CODE_LENGTHS
            .iter()
            .map(|&len| 1 << (MAX_LEN - usize::from(len)))
            .sum();
        assert_eq!(space, 1 << MAX_LEN);
    }

    #[test]
    fn decodes_the_example_of_the_rfc() {
        let coded = b"\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
        assert_eq!(decode(coded).unwrap(), b"www.example.com");
    }

    #[test]
    fn refuses_eos_and_bad_padding() {
        assert_eq!(decode(b"\xff\xff\xff\xff"), None);
        assert_eq!(decode(b"\x1f\xff"), None);
        assert_eq!(decode(b"\x18"), None);
    }

    #[test]
    fn agrees_with_another_decoder() {
        let mut other = loona_hpack::huffman::HuffmanDecoder::new();
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(7541);
        let mut accepted = 0;
        for _ in 0..20_000 {
            // Mostly ones, to reach the long codes.
            let mut byte = || {
                if rng.random() {
                    0xff
                } else {
                    rng.random::<u8>()
                }
            };
            let coded: Vec<u8> = (0..byte() % 9).map(|_| byte()).collect();
            let decoded = decode(&coded);
            assert_eq!(decoded, other.decode(&coded).ok(), "{coded:02x?}");
            accepted += usize::from(decoded.is_some_and(|bytes| !bytes.is_empty()));
        }
        assert!(accepted > 1000);
    }
}
