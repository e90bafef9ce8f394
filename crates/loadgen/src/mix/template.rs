//! Text with placeholders: `{uuid}`, `{env:NAME}` and the `{column}`s of `-data`.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Context as _, bail, ensure};
use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

use super::data::{Column, Data, Row};

const BLANK_UUID: &[u8; 36] = b"00000000-0000-4000-8000-000000000000";
/// No placeholder is longer.
const LONGEST: usize = 128;
/// All but RFC 3986's unreserved characters.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// What a request line cannot carry.
const UNSENDABLE: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'`')
    .add(b'#');

/// Where a text goes, which decides how values are written into it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Context {
    /// A whole URL.
    Url,
    /// A header's value.
    Header,
    /// A body or a message.
    Body,
    /// The body of a form.
    Form,
}

/// Bytes that may be different for each call.
#[derive(Clone, Debug, Default)]
pub struct Template(Vec<Part>);

/// No two texts are neighbours.
#[derive(Clone, Debug)]
enum Part {
    Text(Bytes),
    Uuid,
    Column(usize, Escape),
}

#[derive(Clone, Copy, Debug)]
enum Escape {
    None,
    Percent(&'static AsciiSet),
    Json,
}

impl Template {
    /// Text in which braces mean nothing.
    pub(crate) fn literal(text: impl Into<Bytes>) -> Self {
        let mut template = Self::default();
        template.push(Part::Text(text.into()));
        template
    }

    pub(crate) fn append(&mut self, other: &Self) {
        other.0.iter().for_each(|part| self.push(part.clone()));
    }

    fn push(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Text(text)) if text.is_empty() => {}
            (Some(Part::Text(last)), Part::Text(text)) => {
                let mut joined = Vec::from(std::mem::take(last));
                joined.extend_from_slice(&text);
                *last = joined.into();
            }
            (_, part) => self.0.push(part),
        }
    }

    /// Of a URL: the text before its first placeholder, and the rest as a request line carries it.
    pub(crate) fn split_url(&self) -> (&[u8], Self) {
        let (start, rest) = match &self.0[..] {
            [Part::Text(start), ..] if start.contains(&b'#') => (&start[..], &[][..]),
            [Part::Text(start), rest @ ..] => (&start[..], rest),
            all => (&[][..], all),
        };
        let mut sendable = Self::default();
        for part in rest {
            let Part::Text(text) = part else {
                sendable.push(part.clone());
                continue;
            };
            let fragment = memchr::memchr(b'#', text);
            let kept = percent_encode(&text[..fragment.unwrap_or(text.len())], UNSENDABLE);
            sendable.push(Part::Text(kept.to_string().into()));
            if fragment.is_some() {
                break;
            }
        }
        (start, sendable)
    }

    /// The bytes, if they are the same for every call.
    #[inline]
    pub(crate) fn fixed(&self) -> Option<&[u8]> {
        match &self.0[..] {
            [] => Some(&[]),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// The length, if that is the same for every call.
    pub(crate) fn length(&self) -> Option<usize> {
        let lengths = self.0.iter().map(|part| match part {
            Part::Text(text) => Some(text.len()),
            Part::Uuid => Some(BLANK_UUID.len()),
            Part::Column(..) => None,
        });
        lengths.sum()
    }

    /// Appends the bytes for one call.
    #[inline]
    pub(crate) fn write(&self, row: Row<'_>, out: &mut Vec<u8>) {
        for part in &self.0 {
            match part {
                Part::Text(text) => out.extend_from_slice(text),
                Part::Uuid => out.extend(uuid()),
                Part::Column(column, escape) => escape.write(row.get(*column).as_bytes(), out),
            }
        }
    }

    /// The bytes for one call, to give away.
    pub(crate) fn render(&self, row: Row<'_>) -> Bytes {
        match &self.0[..] {
            [] => Bytes::new(),
            [Part::Text(text)] => text.clone(),
            _ => {
                let mut bytes = Vec::new();
                self.write(row, &mut bytes);
                bytes.into()
            }
        }
    }

    /// The bytes for each row of `data`.
    pub fn render_all(&self, data: &Data) -> impl Iterator<Item = Bytes> {
        data.rows().map(|row| self.render(row))
    }
}

impl Escape {
    #[inline]
    fn write(self, value: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::None => out.extend_from_slice(value),
            Self::Percent(set) => {
                percent_encode(value, set).for_each(|it| out.extend(it.as_bytes()))
            }
            Self::Json => {
                let start = out.len();
                serde_json::to_writer(&mut *out, &String::from_utf8_lossy(value))
                    .expect("a vector takes any write");
                // The template has the quotes.
                out.pop();
                out.remove(start);
            }
        }
    }
}

/// A new one of version 4.
fn uuid() -> [u8; 36] {
    let mut random: u128 = rand::random();
    BLANK_UUID.map(|digit| {
        let nibble = match digit {
            b'0' => random & 0xf,
            b'8' => random & 0x3 | 0x8,
            _ => return digit,
        };
        random >>= 4;
        b"0123456789abcdef"[nibble as usize]
    })
}

/// Reads templates, and notes the columns that they name.
#[derive(Debug, Default)]
pub struct Placeholders {
    /// A run that was asked for over HTTP must not see the server's environment.
    pub reads_environment: bool,
    /// Whether the run has `-targets`.
    pub has_targets: bool,
    /// Whether it has `-data`.
    pub has_data: bool,
    /// Whether it is not HTTP, where Fortio sends `{uuid}` as it is.
    pub keeps_uuid: bool,
    /// Whether a `{uuid}` has been taken for a random one.
    pub has_made_uuid: bool,
    /// Those named so far.
    pub columns: Vec<Column>,
}

impl Placeholders {
    /// `place` says where `text` is from, should a column be missing later.
    pub fn parse(
        &mut self,
        text: &Bytes,
        context: Context,
        place: &str,
    ) -> anyhow::Result<Template> {
        let is_body = matches!(context, Context::Body | Context::Form);
        // Without -targets and -data, a command line means what it does to Fortio.
        let is_extended = self.has_targets || self.has_data;
        if is_body && is_extended && encoding_rs::Encoding::for_bom(text).is_some() {
            let decoded = encoding_rs::UTF_8.decode(text).0;
            let decoded = Bytes::from(decoded.trim_start_matches('\u{feff}').to_owned());
            let template = self.parse(&decoded, context, place)?;
            let is_plain = template.fixed() == Some(&decoded);
            return Ok(if is_plain {
                Template::literal(text.clone())
            } else {
                template
            });
        }
        let is_foreign_text = self.has_data && str::from_utf8(text).is_err() && !text.contains(&0);
        ensure!(
            !(is_foreign_text && names_column(text)),
            "the body names a {{column}} but is not UTF-8 text; save it as UTF-8"
        );
        let has_uuid = is_extended || !(self.keeps_uuid || context == Context::Header);
        let has_columns = match is_body {
            true => self.has_data && str::from_utf8(text).is_ok(),
            false => is_extended,
        };
        let mut strings = JsonStrings::new(text);
        let (mut template, mut taken) = (Template::default(), 0);
        for open in memchr::memchr_iter(b'{', text) {
            let Some(name) = name_at(text, open) else {
                continue;
            };
            let (mut start, mut end) = (open, open + name.len() + 2);
            let variable = name.strip_prefix("env:").filter(|_| self.reads_environment);
            let (column, is_raw) = name
                .strip_suffix(":raw")
                .map_or((name, false), |it| (it, true));
            let is_uuid = name == "uuid" && has_uuid;
            let is_in_string = is_body && strings.is_inside(open);
            let is_json_value = is_body && strings.is_json() && !is_in_string;
            // Where GraphQL's braces cannot be meant, -data has been forgotten.
            let is_whole_string = is_in_string
                && matches!(text[open - 1], b'"' | b'\\')
                && text.get(end) == Some(&b'"');
            let has_columns =
                has_columns || (self.has_targets && (is_json_value || is_whole_string));
            if !(is_uuid || variable.is_some() || (has_columns && is_column(column))) {
                continue;
            }
            match (text[taken..open].last(), text.get(end)) {
                (Some(b'\\'), _) if is_extended || variable.is_some() => {
                    template.push(Part::Text(text.slice(taken..open - 1)));
                    taken = open;
                    continue;
                }
                // As Postman and others write it.
                (Some(b'{'), Some(b'}')) if is_extended => (start, end) = (start - 1, end + 1),
                _ => {}
            }
            template.push(Part::Text(text.slice(taken..start)));
            taken = end;
            let escape = match context {
                Context::Url if is_raw => Escape::Percent(UNSENDABLE),
                _ if is_raw => Escape::None,
                Context::Url if variable.is_some() && !text[..open].contains(&b'?') => Escape::None,
                Context::Url | Context::Form => Escape::Percent(RESERVED),
                Context::Body if is_in_string => Escape::Json,
                Context::Body | Context::Header => Escape::None,
            };
            self.has_made_uuid |= is_uuid;
            template.push(match variable {
                _ if is_uuid => Part::Uuid,
                Some(variable) => Part::Text(from_environment(variable, escape, context)?),
                None => {
                    let index = self.column(column, context, place)?;
                    self.columns[index].is_json_value |= is_json_value && !is_raw;
                    Part::Column(index, escape)
                }
            });
        }
        template.push(Part::Text(text.slice(taken..)));
        Ok(template)
    }

    /// Fills in the environment, in a text that is the same for every call.
    pub(crate) fn fill(&self, text: &str, context: Context) -> anyhow::Result<String> {
        let mut plain = Self {
            reads_environment: self.reads_environment,
            keeps_uuid: true,
            ..Self::default()
        };
        let template = plain.parse(&text.to_owned().into(), context, "")?;
        Ok(String::from_utf8_lossy(&template.render(Row::default())).into())
    }

    /// Refuses a `{column}` in `text`, which is the value of something that is never filled from `-data`.
    pub(crate) fn refuse_columns(&self, what: &str, text: &str) -> anyhow::Result<()> {
        ensure!(
            !(self.has_data && names_column(text.as_bytes())),
            "{what} is not filled from -data, so it cannot name a {{column}}"
        );
        Ok(())
    }

    fn column(&mut self, name: &str, context: Context, place: &str) -> anyhow::Result<usize> {
        ensure!(
            self.has_data,
            "{{{name}}} needs a CSV file in -data; to send the braces as they are, write \\{{{name}}}"
        );
        let known = self.columns.iter().position(|column| column.name == name);
        let index = known.unwrap_or(self.columns.len());
        self.columns.extend(known.is_none().then(|| Column {
            name: name.to_owned(),
            place: place.to_owned(),
            is_in_header: false,
            is_json_value: false,
        }));
        self.columns[index].is_in_header |= context == Context::Header;
        Ok(index)
    }
}

/// What stands between the brace at `open` and the next, if that closes it.
fn name_at(text: &[u8], open: usize) -> Option<&str> {
    let rest = &text[open + 1..text.len().min(open + LONGEST)];
    let end = memchr::memchr2(b'{', b'}', rest).filter(|&end| rest[end] == b'}')?;
    str::from_utf8(&rest[..end]).ok()
}

fn names_column(text: &[u8]) -> bool {
    memchr::memchr_iter(b'{', text).any(|open| name_at(text, open).is_some_and(is_column))
}

/// This leaves alone the braces of JSON, and those of GraphQL that have a space inside.
fn is_column(name: &str) -> bool {
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && !name.ends_with(' ')
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-. ".contains(c))
}

fn from_environment(variable: &str, escape: Escape, context: Context) -> anyhow::Result<Bytes> {
    let variable = variable.strip_suffix(":raw").unwrap_or(variable);
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    let value =
        value.with_context(|| format!("the variable {variable} is not set, or is empty"))?;
    // A value that was read from a file often keeps the end of its line.
    let value = match context {
        Context::Url | Context::Header => value.as_bytes().trim_ascii(),
        Context::Body | Context::Form => value.as_bytes(),
    };
    if context == Context::Header && http::HeaderValue::from_bytes(value).is_err() {
        bail!("the variable {variable} holds a control character, which a header cannot");
    }
    let mut escaped = Vec::new();
    escape.write(value, &mut escaped);
    Ok(escaped.into())
}

/// Tells which places in a JSON text are within a string.
struct JsonStrings<'a> {
    /// Empty if the text is not JSON.
    text: &'a [u8],
    read: usize,
    is_inside: bool,
}

impl<'a> JsonStrings<'a> {
    fn new(text: &'a [u8]) -> Self {
        let unmarked = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let mut marks = unmarked.iter().filter(|byte| !byte.is_ascii_whitespace());
        let is_json = matches!(
            (marks.next(), marks.next()),
            (Some(b'['), _) | (Some(b'{'), Some(b'"'))
        );
        Self {
            text: if is_json { text } else { &[] },
            read: 0,
            is_inside: false,
        }
    }

    fn is_json(&self) -> bool {
        !self.text.is_empty()
    }

    /// Each `place` comes after the one before.
    fn is_inside(&mut self, place: usize) -> bool {
        while let Some(&byte) = self.text.get(self.read).filter(|_| self.read < place) {
            self.is_inside ^= byte == b'"';
            self.read += if byte == b'\\' { 2 } else { 1 };
        }
        self.is_inside
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_written_as_their_place_needs() {
        for (context, text, expected) in [
            (Context::Url, "/{v}?n={{n}}", "/a%2F%22b%22%20%26%23?n=7"),
            (Context::Url, r"/{v:raw}\{n}", "/a/%22b%22%20&%23{n}"),
            (Context::Header, "{v}", r#"a/"b" &#"#),
            (Context::Form, "v={v}", "v=a%2F%22b%22%20%26%23"),
            (
                Context::Body,
                r#"{"\"":"{v}","n":{n}}"#,
                r#"{"\"":"a/\"b\" &#","n":7}"#,
            ),
            (
                Context::Body,
                r#"say "{v}" { n } {}"#,
                r#"say "a/"b" &#" { n } {}"#,
            ),
        ] {
            let mut placeholders = Placeholders {
                has_data: true,
                ..Placeholders::default()
            };
            let template = placeholders.parse(&text.into(), context, "").unwrap();
            let csv = "n,v\n7,\"a/\"\"b\"\" &#\"";
            let data = Data::parse("", csv, &placeholders.columns).unwrap();
            assert_eq!(Vec::from_iter(template.render_all(&data)), [expected]);
        }
    }
}
