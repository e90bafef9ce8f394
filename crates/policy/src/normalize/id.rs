//! Random UUIDs for `x-request-id`.

const LENGTH: usize = 36;
/// Made this many at a time, to share the call for random bytes.
const BATCH: usize = 128;

#[derive(Default)]
pub(crate) struct RequestIds {
    unused: Vec<[u8; 16]>,
}

impl RequestIds {
    /// `None` only if the system has no random numbers to give.
    pub(super) fn take(&mut self) -> Option<[u8; LENGTH]> {
        if self.unused.is_empty() {
            let mut random = [[0; 16]; BATCH];
            aws_lc_rs::rand::fill(random.as_flattened_mut()).ok()?;
            self.unused.extend(random);
        }
        self.unused.pop().map(version_4)
    }
}

fn version_4(mut bytes: [u8; 16]) -> [u8; LENGTH] {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    const PLACES: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];
    bytes[6] = 0x40 | (bytes[6] & 0x0F);
    bytes[8] = 0x80 | (bytes[8] & 0x3F);
    let mut text = [b'-'; LENGTH];
    for (byte, place) in bytes.into_iter().zip(PLACES) {
        text[place] = DIGITS[usize::from(byte >> 4)];
        text[place + 1] = DIGITS[usize::from(byte & 0x0F)];
    }
    text
}
