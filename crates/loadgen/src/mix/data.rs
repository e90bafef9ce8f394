//! `-data`: the rows of a CSV file, and which of them each call takes.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord, Trim};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// Spreadsheets choose among these by the user's language.
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many rows may stand above the one that names the columns.
const MAX_TITLE_ROWS: usize = 20;

/// A column that a placeholder names.
#[derive(Clone, Debug)]
pub struct Column {
    pub(super) name: String,
    /// Where it was first named.
    pub(super) place: String,
    pub(super) is_in_header: bool,
    /// Whether it stands in a JSON body outside a string.
    pub(super) is_json_value: bool,
}

/// The cells of the columns that are used, end to end.
#[derive(Debug, Default, PartialEq)]
pub struct Data {
    cells: String,
    /// Where each cell ends, row by row.
    ends: Vec<u32>,
    width: usize,
    pub(super) has_uuid_column: bool,
    selection: Selection,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Selection {
    /// With one, rows are drawn at random.
    pub(super) seed: Option<u64>,
    pub(super) first: u64,
    pub(super) step: u64,
}

/// How many rows one target has taken, on all threads.
#[derive(Debug, Default)]
pub(crate) struct Cursor(AtomicU64);

/// The values of one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Row<'a>(Option<(&'a Data, usize)>);

impl<'a> Row<'a> {
    #[inline]
    pub(super) fn get(self, column: usize) -> &'a str {
        let Some((data, row)) = self.0 else { return "" };
        let cell = row * data.width + column;
        let start = cell.checked_sub(1).map_or(0, |before| data.ends[before]);
        &data.cells[start as usize..data.ends[cell] as usize]
    }
}

impl Data {
    /// Reads `columns` from `text`, which is the file at `path`.
    pub fn parse(path: &str, text: &str, columns: &[Column]) -> anyhow::Result<Self> {
        ensure!(
            !columns.is_empty(),
            "-data has no effect, since no URL, header or body names a {{column}} of {path}. A column called uuid is written {{UUID}}"
        );
        let Header {
            mut reader,
            record: header,
        } = Header::find(text, columns).with_context(|| format!("{path} is empty"))?;
        let places = columns.iter().map(|column| place(path, &header, column));
        let places = places.collect::<anyhow::Result<Vec<_>>>()?;
        let mut data = Self {
            width: columns.len(),
            has_uuid_column: header.iter().any(|it| it.eq_ignore_ascii_case("uuid")),
            ..Self::default()
        };
        let mut record = StringRecord::new();
        while reader.read_record(&mut record)? {
            let start = record.position().map_or(0, |it| it.byte() as usize);
            let raw = &text.as_bytes()[start..reader.position().byte() as usize];
            data.push(&record, raw, &header, &places, columns)
                .with_context(|| format!("{path}, line {}", line_at(text, start)))?;
        }
        ensure!(
            !data.ends.is_empty(),
            "{path} has no row below the names of its columns"
        );
        data.cells.shrink_to_fit();
        data.ends.shrink_to_fit();
        Ok(data)
    }

    fn push(
        &mut self,
        record: &StringRecord,
        raw: &[u8],
        header: &StringRecord,
        places: &[usize],
        columns: &[Column],
    ) -> anyhow::Result<()> {
        // Files that were joined repeat their first row.
        if record.iter().all(str::is_empty) || (record == header && header.len() > 1) {
            return Ok(());
        }
        let has_open_quote = || raw.iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        ensure!(
            !(record.as_slice().contains(['\n', '\r']) && has_open_quote()),
            "a quote is not closed"
        );
        let used = |cells: &StringRecord| {
            cells.len() - cells.iter().rev().take_while(|it| it.is_empty()).count()
        };
        let (has, needs) = (used(record), used(header));
        ensure!(
            has <= header.len(),
            "it has {has} values for {needs} columns; put quotes around a value that holds the separator"
        );
        ensure!(
            record.len() >= needs,
            "it has {} values for {needs} columns",
            record.len()
        );
        for (&place, column) in places.iter().zip(columns) {
            // The reader takes quotes after a space for text. Quotes that are meant come in threes.
            let unquoted = record[place]
                .strip_prefix('"')
                .and_then(|it| it.strip_suffix('"'));
            let cell = unquoted
                .filter(|_| !raw.windows(3).any(|it| it == b"\"\"\""))
                .unwrap_or(&record[place]);
            ensure!(
                !column.is_json_value
                    || serde_json::from_str::<serde::de::IgnoredAny>(cell).is_ok(),
                "{{{0}}} stands for a JSON value, such as 1.5, and this is none; put quotes around it in the body, or write {{{0}:raw}}",
                column.name
            );
            ensure!(
                !column.is_in_header || http::HeaderValue::from_bytes(cell.as_bytes()).is_ok(),
                "{{{}}} goes into a header, which cannot hold a line break or a control character",
                column.name
            );
            self.cells.push_str(cell);
            self.ends.push(self.cells.len().try_into()?);
        }
        Ok(())
    }

    pub(super) fn selected(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    pub(crate) fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        (0..self.ends.len() / self.width).map(|row| Row(Some((self, row))))
    }

    /// The row for the next call of target number `target`. After the last of this part comes its first again.
    #[inline]
    pub(crate) fn next(&self, cursor: &Cursor, target: usize) -> Row<'_> {
        let Selection { seed, first, step } = self.selection;
        let taken = cursor.0.fetch_add(1, Ordering::Relaxed);
        let own = (self.rows().len() as u64 - first).div_ceil(step);
        let turn = match seed {
            None => taken % own,
            Some(seed) => {
                let draw = |seed| Xoshiro256PlusPlus::seed_from_u64(seed);
                let start: u64 = draw(seed ^ ((target as u64) << 32)).random();
                draw(start.wrapping_add(taken)).random_range(0..own)
            }
        };
        let row = (first + turn * step) as usize;
        Row(Some((self, row)))
    }
}

/// The row that names the columns, and a reader of those below it.
struct Header<'a> {
    reader: Reader<&'a [u8]>,
    record: StringRecord,
}

impl<'a> Header<'a> {
    /// The first row that has the most of `columns`, under whichever delimiter gives that.
    fn find(text: &'a str, columns: &[Column]) -> Option<Self> {
        let open = |delimiter| {
            let mut builder = ReaderBuilder::new();
            builder
                .delimiter(delimiter)
                .has_headers(false)
                .flexible(true);
            builder.trim(Trim::All).from_reader(text.as_bytes())
        };
        let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
            let rows = open(delimiter).into_records().take(MAX_TITLE_ROWS + 1);
            rows.flatten().enumerate().map(move |(row, record)| {
                let has = |column: &&Column| record.iter().any(|it| is_named(it, column));
                let missing = columns.len() - columns.iter().filter(has).count();
                (missing, row, usize::MAX - record.len(), delimiter)
            })
        });
        let (_, row, _, delimiter) = candidates.min_by_key(|it| (it.0, it.1, it.2))?;
        let mut reader = open(delimiter);
        let record = reader.records().nth(row)?.ok()?;
        Some(Self { reader, record })
    }
}

/// People write `User ID` in a sheet and `{user_id}` in a URL.
fn is_named(heading: &str, column: &Column) -> bool {
    let letters = |text: &str| {
        let kept = text.chars().filter(|c| c.is_alphanumeric());
        String::from_iter(kept.flat_map(char::to_lowercase))
    };
    letters(heading) == letters(&column.name)
}

/// The headings are not quoted: in a file that lacks them they are data, and may be secret.
fn place(path: &str, header: &StringRecord, column: &Column) -> anyhow::Result<usize> {
    let Column { name, place, .. } = column;
    let matching = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..header.len()).filter(|&index| test(&header[index])))
    };
    let (exact, alike) = (
        matching(&|it| it == name),
        matching(&|it| is_named(it, column)),
    );
    match (&exact[..], &alike[..]) {
        (&[index], _) | (_, &[index]) => Ok(index),
        (_, []) => match header.iter().find(|it| strsim::jaro(it, name) > 0.8) {
            Some(near) => {
                bail!("{place}: {path} has no column {{{name}}}; did you mean {{{near}}}?")
            }
            None => bail!(
                "{place}: {path} has no column {{{name}}}. Its first row must name its columns. \
                 To send the braces as they are, write \\{{{name}}}"
            ),
        },
        _ => bail!("{place}: {path} has several columns named {name}; rename one"),
    }
}

/// The reader's own count is of the blank lines before a row, and knows only line feeds.
fn line_at(text: &str, start: usize) -> usize {
    let blank = text.as_bytes()[start..].iter();
    let before = &text[..start + blank.take_while(|byte| b"\r\n".contains(byte)).count()];
    before.matches(['\r', '\n']).count() - before.matches("\r\n").count() + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Data, String> {
        let column = |name: &str| Column {
            name: name.into(),
            place: "the URL".into(),
            is_in_header: name == "city",
            is_json_value: name == "user_id",
        };
        let data = Data::parse("d.csv", text, &[column("user_id"), column("city")]);
        data.map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn files_as_spreadsheets_save_them_give_the_same_rows() {
        let clean = parse("user_id,note,city\n1,,Köln\n2,x,\"a, b\"\n").unwrap();
        assert_eq!(
            (&*clean.cells, &*clean.ends),
            ("1Köln2a, b", &[1, 6, 7, 11][..])
        );
        for text in [
            "User ID;Note;City\r\n1;;Köln\r\n;;\r\n2;x;a, b",
            "sep=;\nUsers of May\n\ncity ; user_id;\nKöln; 1;\na, b;2;\n\n",
            "\"user_id\"\t\"city\"\r1\t \"Köln\"\ruser_id\tcity\r2\ta, b\r",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn a_mistake_names_its_line() {
        for (text, expected) in [
            (
                "user_id,city\r\n\r\n1,a, b",
                "line 3: it has 3 values for 2",
            ),
            ("user_id,city\n1,a\nTotal", "line 3: it has 1 values for 2"),
            (
                "city,user_id\na,\"1\nb,2\n",
                "line 2: a quote is not closed",
            ),
            (
                "user_id,city\n1,\"a\nb\"",
                "line 2: {city} goes into a header",
            ),
            (
                "user_id,cty\n1,a",
                "the URL: d.csv has no column {city}; did you mean {cty}?",
            ),
            ("1,hunter2", "must name its columns"),
            ("user_id,city,city\n1,a,b", "several columns"),
            ("user_id,city\n,\n", "no row"),
            (
                "user_id;city\n1,5;a",
                "line 2: {user_id} stands for a JSON value",
            ),
            ("", "is empty"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(
                message.contains(expected) && !message.contains("hunter2"),
                "{message}"
            );
        }
    }
}
