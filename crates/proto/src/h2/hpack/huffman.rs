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

/// The code, arranged for decoding.
struct Tables {
    /// For each value of the next eight bits, the symbol that they begin with and its length. The
    /// length is zero if its code is longer, as that of no letter or digit is.
    short: [(u8, u8); 256],
    /// For each length, its first code, and how many codes have it.
    codes: [(u32, u32); MAX_LEN + 1],
    /// The symbols in the order of their codes.
    symbols: [u16; 257],
}

static TABLES: Tables = {
    let mut tables = Tables {
        short: [(0, 0); 256],
        codes: [(0, 0); MAX_LEN + 1],
        symbols: [0; 257],
    };
    let (mut len, mut place, mut code) = (1, 0, 0);
    while len <= MAX_LEN {
        let (first, mut symbol) = (code, 0);
        while symbol < CODE_LENGTHS.len() {
            if CODE_LENGTHS[symbol] as usize == len {
                tables.symbols[place] = symbol as u16;
                let mut rest = 0;
                while len <= 8 && rest < 1 << (8 - len) {
                    tables.short[(code << (8 - len) | rest) as usize] = (symbol as u8, len as u8);
                    rest += 1;
                }
                (place, code) = (place + 1, code + 1);
            }
            symbol += 1;
        }
        tables.codes[len] = (first, code - first);
        (len, code) = (len + 1, code << 1);
    }
    tables
};

/// Appends what `coded` stands for, or returns `None` if it holds EOS or ends in anything but up to
/// seven ones.
pub(super) fn decode(mut coded: &[u8], decoded: &mut Vec<u8>) -> Option<()> {
    decoded.reserve(coded.len() * 8 / 5);
    // The bits that have been read and not used, at the top, and their number.
    let (mut bits, mut count) = (0u64, 0);
    loop {
        if count < MAX_LEN {
            while count <= 56
                && let Some(&byte) = coded.split_off_first()
            {
                bits |= u64::from(byte) << (56 - count);
                count += 8;
            }
        }
        let (symbol, len) = match TABLES.short[(bits >> 56) as usize] {
            (_, 0) => long_code(bits)?,
            (symbol, len) => (symbol.into(), len.into()),
        };
        if len > count {
            return (count < 8 && bits.leading_ones() as usize == count).then_some(());
        }
        if symbol == EOS {
            return None;
        }
        decoded.push(symbol as u8);
        (bits, count) = (bits << len, count - len);
    }
}

/// The symbol whose code is at the top of `bits`, and its length. The code is complete, so there is one.
fn long_code(bits: u64) -> Option<(u16, usize)> {
    let mut place = 0;
    for (len, &(first, count)) in TABLES.codes.iter().enumerate().skip(1) {
        let offset = (bits >> (64 - len)) as u32 - first;
        if offset < count {
            return Some((TABLES.symbols[(place + offset) as usize], len));
        }
        place += count;
    }
    None
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn decode(coded: &[u8]) -> Option<Vec<u8>> {
        let mut decoded = Vec::new();
        super::decode(coded, &mut decoded).map(|()| decoded)
    }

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
            let coded: Vec<u8> = (0..byte() % 17).map(|_| byte()).collect();
            let decoded = decode(&coded);
            assert_eq!(decoded, other.decode(&coded).ok(), "{coded:02x?}");
            accepted += usize::from(decoded.is_some_and(|bytes| !bytes.is_empty()));
        }
        assert!(accepted > 1000);
    }
}
