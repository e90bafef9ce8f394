//! The bytes that each part of a message may hold (RFC 9110, section 5).

static TOKEN: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 128_u8 {
        table[byte as usize] = byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'#'..=b'\'' | b'*' | b'+' | b'-' | b'.' | b'^'..=b'`' | b'|' | b'~');
        byte += 1;
    }
    table
};

const DELETE: u8 = 0x7f;

/// How many of the first bytes may be in a method or a field's name.
#[inline]
pub(crate) fn token_len(bytes: &[u8]) -> usize {
    let is_other = |&byte: &u8| !TOKEN[usize::from(byte)];
    bytes.iter().position(is_other).unwrap_or(bytes.len())
}

/// How many of the first bytes may be in a request target.
#[inline]
pub(crate) fn target_len(bytes: &[u8]) -> usize {
    len_from(b'!', bytes)
}

/// How many of the first bytes may be in a field's value or a reason phrase.
#[inline]
pub(crate) fn value_len(bytes: &[u8]) -> usize {
    let mut len = len_from(b' ', bytes);
    while bytes.get(len) == Some(&b'\t') {
        len += 1 + len_from(b' ', &bytes[len + 1..]);
    }
    len
}

/// The length of the run with no byte below `lowest` and no DEL, found eight bytes at a time.
#[inline]
fn len_from(lowest: u8, bytes: &[u8]) -> usize {
    let each = |byte: u8| u64::from_le_bytes([byte; 8]);
    // A borrow can set further bits, but only above the first that is rightly set.
    let below = |word: u64, bound: u8| word.wrapping_sub(each(bound)) & !word & each(0x80);
    let (words, rest) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let found = below(word, lowest) | below(word ^ each(DELETE), 1);
        if found != 0 {
            return index * 8 + found.trailing_zeros() as usize / 8;
        }
    }
    let is_other = |&byte: &u8| byte < lowest || byte == DELETE;
    words.len() * 8 + rest.iter().position(is_other).unwrap_or(rest.len())
}

#[cfg(test)]
mod tests {
    use http::{HeaderName, HeaderValue};

    use super::*;

    #[test]
    fn each_byte_is_classed_alike_wherever_it_stands() {
        for (byte, filler) in (0..=u8::MAX).flat_map(|byte| [b'a', b'!', 0xff].map(|it| (byte, it)))
        {
            for at in 0..20 {
                let mut bytes = [filler; 20];
                bytes[at] = byte;
                let expected = |is_allowed| if is_allowed { bytes.len() } else { at };
                let is_value = HeaderValue::from_bytes(&[byte]).is_ok();
                assert_eq!(value_len(&bytes), expected(is_value));
                assert_eq!(
                    target_len(&bytes),
                    expected(is_value && !b" \t".contains(&byte))
                );
            }
            let is_name = HeaderName::from_bytes(&[byte]).is_ok();
            assert_eq!(token_len(&[byte]) == 1, is_name, "{byte:#x}");
        }
    }
}
