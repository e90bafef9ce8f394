//! Looks up and edits the fields of a [`Head`].
//!
//! A name that is looked for must be in lower case. It matches a field's name in any case.

use super::syntax::{token_len, value_len};
use super::{Entry, Head, Invalid, Span};

/// One header or trailer field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    /// In the case in which it came.
    pub name: &'a [u8],
    /// Without white space around it.
    pub value: &'a [u8],
    /// Whether HPACK must keep it out of every table.
    pub is_sensitive: bool,
}

impl Field<'_> {
    /// Whether the field has this name, in any case.
    #[inline]
    pub fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }
}

impl Head {
    /// The number of fields.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has no fields.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The fields in order, without HTTP/2's pseudo-headers.
    #[inline]
    pub fn fields(&self) -> impl Iterator<Item = Field<'_>> + Clone {
        self.entries.iter().map(|entry| entry.read(&self.bytes))
    }

    /// The value of the first field of that name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    /// The values of all fields of that name.
    #[inline]
    pub fn get_all<'h>(&'h self, name: &str) -> impl DoubleEndedIterator<Item = &'h [u8]> {
        let name = name.as_bytes();
        let candidates = if self.may_have(name) {
            &*self.entries
        } else {
            &[]
        };
        candidates
            .iter()
            .filter(move |entry| entry.is(name, &self.bytes))
            .map(|entry| entry.value.read(&self.bytes))
    }

    /// Whether a field has that name.
    #[inline]
    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// False only if no two fields have the same name. It spares a search.
    #[inline]
    pub fn may_repeat_a_name(&self) -> bool {
        self.may_repeat
    }

    /// Whether `name` appears exactly once, with `expected` as its value in any case.
    pub fn has_only(&self, name: &str, expected: &str) -> bool {
        let mut values = self.get_all(name);
        let is_expected = |value: &[u8]| value.eq_ignore_ascii_case(expected.as_bytes());
        values.next().is_some_and(is_expected) && values.next().is_none()
    }

    /// The items of a comma-separated list, over all the lines of that name.
    pub fn tokens<'h>(&'h self, name: &str) -> impl Iterator<Item = &'h [u8]> {
        self.get_all(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
            .filter(|token| !token.is_empty())
    }

    /// Adds a field at the end. White space around `value` is dropped.
    pub fn append(&mut self, name: &[u8], value: &[u8]) -> Result<(), Invalid> {
        if name.is_empty() || token_len(name) < name.len() {
            return Err(Invalid::Name);
        }
        let (value, stored) = (self.store_value(value)?, self.store(name)?);
        self.push(name, stored, value);
        Ok(())
    }

    /// As [`Self::append`], for a field that came in HPACK's never-indexed form.
    pub fn append_sensitive(&mut self, name: &[u8], value: &[u8]) -> Result<(), Invalid> {
        self.append(name, value)?;
        if let Some(entry) = self.entries.last_mut() {
            entry.is_sensitive = true;
        }
        Ok(())
    }

    /// Makes `value` the only one of that name. An existing field keeps its place and spelling.
    pub fn set(&mut self, name: &[u8], value: &[u8]) -> Result<(), Invalid> {
        let find = || (self.entries.iter()).position(|entry| entry.is(name, &self.bytes));
        let Some(first) = self.may_have(name).then(find).flatten() else {
            return self.append(name, value);
        };
        let mut kept = self.entries[first];
        kept.value = self.store_value(value)?;
        self.entries.retain(|entry| {
            let is_replaced = entry.is(name, &self.bytes);
            kept.is_sensitive |= is_replaced && entry.is_sensitive;
            !is_replaced
        });
        self.entries.insert(first, kept);
        Ok(())
    }

    /// Removes every field of that name, and says whether there was one.
    pub fn remove(&mut self, name: &str) -> bool {
        let before = self.len();
        if self.may_have(name.as_bytes()) {
            (self.entries).retain(|entry| !entry.is(name.as_bytes(), &self.bytes));
        }
        self.len() < before
    }

    /// Keeps only the fields that `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(Field<'_>) -> bool) {
        self.entries.retain(|entry| keep(entry.read(&self.bytes)));
    }

    /// Adds a field whose text has been checked, and is in the buffer or about to be.
    #[inline]
    pub(crate) fn push(&mut self, text: &[u8], name: Span, value: Span) {
        self.may_repeat |= self.may_have(text);
        self.name_hashes |= hash_bit(text);
        self.entries.push(Entry {
            name,
            value,
            is_sensitive: false,
        });
    }

    #[inline]
    fn may_have(&self, name: &[u8]) -> bool {
        self.name_hashes & hash_bit(name) != 0
    }

    fn store_value(&mut self, value: &[u8]) -> Result<Span, Invalid> {
        if value_len(value) < value.len() {
            return Err(Invalid::Value);
        }
        self.store(value.trim_ascii())
    }
}

impl Entry {
    #[inline]
    fn read<'b>(&self, bytes: &'b [u8]) -> Field<'b> {
        Field {
            name: self.name.read(bytes),
            value: self.value.read(bytes),
            is_sensitive: self.is_sensitive,
        }
    }

    #[inline]
    fn is(&self, name: &[u8], bytes: &[u8]) -> bool {
        self.name.len() == name.len() && self.name.read(bytes).eq_ignore_ascii_case(name)
    }
}

/// The same for a name in any case.
#[inline]
fn hash_bit(name: &[u8]) -> u128 {
    let last = name.last().map_or(0, |byte| usize::from(byte & 0x1f));
    1 << ((name.len() * 11 + last) % 128)
}
