//! The part of BSON that one command and its reply need.

/// The type of a 64-bit float.
pub const DOUBLE: u8 = 0x01;
/// The type of a UTF-8 string.
pub const STRING: u8 = 0x02;
/// The type of an embedded document.
pub const DOCUMENT: u8 = 0x03;
/// The type of binary data.
pub const BINARY: u8 = 0x05;
pub(super) const BOOLEAN: u8 = 0x08;
pub(super) const INT64: u8 = 0x12;

/// Writes the type and the name of a field. Its value must follow.
pub fn key<'a>(out: &'a mut Vec<u8>, kind: u8, name: &str) -> &'a mut Vec<u8> {
    out.push(kind);
    out.extend(name.bytes().chain([0]));
    out
}

pub(super) fn string(out: &mut Vec<u8>, name: &str, value: &str) {
    key(out, STRING, name).extend((value.len() as u32 + 1).to_le_bytes());
    out.extend(value.bytes().chain([0]));
}

/// Writes a document with the given `fields`.
pub fn document(out: &mut Vec<u8>, fields: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    fields(out);
    out.push(0);
    write_length(out, start);
}

pub(super) fn write_length(out: &mut [u8], start: usize) {
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// The encoded value of a document's field.
pub fn field<'a>(document: &'a [u8], kind: u8, name: &str) -> Option<&'a [u8]> {
    let mut rest = document.get(4..)?;
    loop {
        let (&its_kind, after) = rest.split_first()?;
        let (its_name, after) = after.split_at(after.iter().position(|byte| *byte == 0)?);
        let after = &after[1..];
        let stated = || Some(u32::from_le_bytes(*after.first_chunk()?) as usize);
        // The unnamed kinds are null, int32, date, timestamp, object id and array.
        let length = match its_kind {
            0x0a => 0,
            BOOLEAN => 1,
            0x10 => 4,
            DOUBLE | INT64 | 0x09 | 0x11 => 8,
            0x07 => 12,
            // An empty document is its length and a final zero.
            DOCUMENT | 0x04 => stated().filter(|length| *length >= 5)?,
            STRING => stated()?.checked_add(4)?,
            BINARY => stated()?.checked_add(5)?,
            _ => return None,
        };
        let (value, after) = after.split_at_checked(length)?;
        if (its_kind, its_name) == (kind, name.as_bytes()) {
            return Some(value);
        }
        rest = after;
    }
}
