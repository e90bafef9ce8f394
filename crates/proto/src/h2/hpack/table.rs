//! The static table and the dynamic table (RFC 7541, section 2.3).

use std::collections::VecDeque;

use culvert_codec::{Codec, DecodeError, Reader, Writer};

/// The default of SETTINGS_HEADER_TABLE_SIZE.
pub(super) const DEFAULT_SIZE: usize = 4096;

/// The size of a field, in a table and in a header list.
pub fn field_size(name: &[u8], value: &[u8]) -> usize {
    name.len() + value.len() + 32
}

/// Both tables, in one space of indices that starts at 1.
#[derive(Clone, Debug)]
pub(super) struct Table {
    /// Names and values, oldest first. Those of evicted entries stay until the room is needed.
    bytes: Vec<u8>,
    /// Newest first.
    entries: VecDeque<Entry>,
    size: usize,
    capacity: usize,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    start: u32,
    name_len: u32,
    value_len: u32,
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            bytes: Vec::new(),
            entries: VecDeque::new(),
            size: 0,
            capacity: DEFAULT_SIZE,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        self.evict_to(capacity);
    }

    pub(super) fn allocated(&self) -> usize {
        self.bytes.capacity() + self.entries.capacity() * size_of::<Entry>()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<(&[u8], &[u8])> {
        let index = index.checked_sub(1)?;
        match STATIC_TABLE.get(index) {
            Some((name, value)) => Some((name.as_bytes(), value.as_bytes())),
            None => Some(self.field(self.entries.get(index - STATIC_TABLE.len())?)),
        }
    }

    /// The index of this field in the dynamic table.
    pub(super) fn find(&self, name: &[u8], value: &[u8]) -> Option<usize> {
        let position = self.entries.iter().position(|entry| {
            entry.value_len as usize == value.len()
                && entry.name_len as usize == name.len()
                && self.field(entry) == (name, value)
        });
        Some(STATIC_TABLE.len() + 1 + position?)
    }

    /// Adds a field. One that is larger than the table empties it.
    pub(super) fn insert(&mut self, name: &[u8], value: &[u8]) {
        let size = field_size(name, value);
        self.evict_to(self.capacity.saturating_sub(size));
        if size > self.capacity {
            return;
        }
        self.make_room(name.len() + value.len());
        self.entries.push_front(Entry {
            start: self.bytes.len() as u32,
            name_len: name.len() as u32,
            value_len: value.len() as u32,
        });
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value);
        self.size += size;
    }

    #[inline]
    fn field(&self, entry: &Entry) -> (&[u8], &[u8]) {
        let (name, rest) = self.bytes[entry.start as usize..].split_at(entry.name_len as usize);
        (name, &rest[..entry.value_len as usize])
    }

    fn evict_to(&mut self, size: usize) {
        while self.size > size
            && let Some(entry) = self.entries.pop_back()
        {
            let (name, value) = self.field(&entry);
            self.size -= field_size(name, value);
        }
    }

    /// Drops evicted bytes if `len` more do not fit. Half as much again as is live is then kept
    /// free, so that a byte is moved twice at most, on average.
    fn make_room(&mut self, len: usize) {
        if self.bytes.len() + len <= self.bytes.capacity() {
            return;
        }
        let oldest = self.entries.back();
        let evicted = oldest.map_or(self.bytes.len() as u32, |entry| entry.start);
        self.bytes.drain(..evicted as usize);
        for entry in &mut self.entries {
            entry.start -= evicted;
        }
        self.bytes.reserve_exact(len + self.bytes.len() / 2);
    }
}

/// What the static table has of a field.
pub(super) enum Static {
    Field(usize),
    /// The index of its name, or zero.
    Name(usize),
}

#[inline]
pub(super) fn find_static(name: &[u8], value: &[u8]) -> Static {
    let first = usize::from(NAMES[slot(name)]);
    let entries = STATIC_TABLE.iter().enumerate().skip(first.wrapping_sub(1));
    let mut found = Static::Name(0);
    for (position, entry) in entries.take_while(|(_, entry)| entry.0.as_bytes() == name) {
        if entry.1.as_bytes() == value {
            return Static::Field(position + 1);
        }
        found = Static::Name(first);
    }
    found
}

/// A hash under which no two names of the static table collide, as building [`NAMES`] checks.
const fn slot(name: &[u8]) -> usize {
    match *name {
        [first, .., last] => (name.len() + first as usize * 10 + last as usize * 4) % 256,
        _ => 0,
    }
}

/// For each [`slot`], the first index of the name that has it, or zero.
static NAMES: [u8; 256] = {
    let (mut names, mut position, mut previous) = ([0; 256], 0, usize::MAX);
    while position < STATIC_TABLE.len() {
        let slot = slot(STATIC_TABLE[position].0.as_bytes());
        if slot != previous {
            assert!(names[slot] == 0);
            names[slot] = position as u8 + 1;
        }
        (position, previous) = (position + 1, slot);
    }
    names
};

/// RFC 7541, appendix A.
#[rustfmt::skip]
static STATIC_TABLE: [(&str, &str); 61] = [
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

/// Its capacity and its fields, the oldest first.
impl Codec for Table {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        (self.capacity, self.entries.len()).encode(out);
        for (name, value) in self.entries.iter().rev().map(|entry| self.field(entry)) {
            out.put_with_length(name);
            out.put_with_length(value);
        }
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let ((capacity, count), mut table) = (<(u32, usize)>::decode(input)?, Self::new());
        table.set_capacity(capacity as usize);
        for _ in 0..count {
            table.insert(input.take_with_length()?, input.take_with_length()?);
        }
        (table.entries.len() == count)
            .then_some(table)
            .ok_or(DecodeError::invalid::<Self>())
    }
}
