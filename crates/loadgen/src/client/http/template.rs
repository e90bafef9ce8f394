//! Bytes in which each `{uuid}` becomes a new random UUID on every call.

use bytes::Bytes;

const TOKEN: &[u8] = b"{uuid}";
const BLANK: &[u8; 36] = b"00000000-0000-4000-8000-000000000000";

#[derive(Clone, Default)]
pub(super) struct Template {
    bytes: Bytes,
    /// Where the UUIDs start.
    holes: Vec<usize>,
}

impl Template {
    pub(super) fn new(text: &[u8]) -> Self {
        let (mut bytes, mut holes, mut rest) = (Vec::new(), Vec::new(), text);
        while let Some(at) = rest.windows(TOKEN.len()).position(|window| window == TOKEN) {
            bytes.extend(&rest[..at]);
            holes.push(bytes.len());
            bytes.extend(BLANK);
            rest = &rest[at + TOKEN.len()..];
        }
        bytes.extend(rest);
        let bytes = bytes.into();
        Self { bytes, holes }
    }

    /// Text in which `{uuid}` means nothing.
    pub(super) fn literal(text: String) -> Self {
        Self {
            bytes: text.into(),
            holes: Vec::new(),
        }
    }

    pub(super) fn concat(parts: &[&Self]) -> Self {
        let (mut bytes, mut holes) = (Vec::new(), Vec::new());
        for part in parts {
            holes.extend(part.holes.iter().map(|hole| hole + bytes.len()));
            bytes.extend_from_slice(&part.bytes);
        }
        let bytes = bytes.into();
        Self { bytes, holes }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn varies(&self) -> bool {
        !self.holes.is_empty()
    }

    /// The bytes for one call. `scratch` is used only if they vary.
    #[inline]
    pub(super) fn render<'a>(&'a self, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if !self.varies() {
            return &self.bytes;
        }
        scratch.clear();
        scratch.extend_from_slice(&self.bytes);
        for &hole in &self.holes {
            fill(&mut scratch[hole..hole + BLANK.len()]);
        }
        scratch
    }

    /// The bytes for one call, to give away.
    pub(super) fn render_owned(&self) -> Bytes {
        if !self.varies() {
            return self.bytes.clone();
        }
        let mut bytes = Vec::new();
        self.render(&mut bytes);
        bytes.into()
    }
}

/// Turns [`BLANK`] into a version 4 UUID.
fn fill(uuid: &mut [u8]) {
    let mut random: u128 = rand::random();
    for digit in uuid {
        let nibble = match digit {
            b'0' => random & 0xf,
            b'8' => random & 0x3 | 0x8,
            _ => continue,
        };
        *digit = b"0123456789abcdef"[nibble as usize];
        random >>= 4;
    }
}
