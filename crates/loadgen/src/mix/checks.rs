//! What a reply must be for its call to succeed.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::ensure;
use culvert_results::redact;
use memchr::memmem::Finder;
use serde_json::Value;
use serde_json_path::JsonPath;

/// The most of a body that is kept in order to be parsed.
const MAX_JSON: usize = 16 << 20;
/// A worker keeps no larger buffer between its calls.
const KEPT: usize = 64 << 10;
/// One bit each.
const MAX_TEXTS: usize = u64::BITS as usize;

/// The kind of check that a reply failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Miss {
    Status,
    Body,
    Json,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Checks {
    /// If empty, Fortio's rule holds.
    statuses: Vec<RangeInclusive<u16>>,
    texts: Vec<Finder<'static>>,
    json: Vec<JsonCheck>,
}

impl Checks {
    pub(super) fn add_statuses(&mut self, statuses: &Statuses) {
        self.statuses.extend_from_slice(&statuses.0);
    }

    pub(super) fn add_text(&mut self, text: &str) -> anyhow::Result<()> {
        ensure!(
            !text.is_empty(),
            "expect-body is empty, and would pass any reply"
        );
        self.add_finder(Finder::new(text).into_owned())
    }

    fn add_finder(&mut self, finder: Finder<'static>) -> anyhow::Result<()> {
        ensure!(
            self.texts.len() < MAX_TEXTS,
            "a reply can be searched for {MAX_TEXTS} texts"
        );
        self.texts.push(finder);
        Ok(())
    }

    pub(super) fn add_json(&mut self, check: JsonCheck) {
        self.json.push(check);
    }

    /// These, and those of one target, whose statuses take the place of these.
    pub(crate) fn and(&self, own: &Self) -> anyhow::Result<Self> {
        let mut both = self.clone();
        if !own.statuses.is_empty() {
            both.statuses.clone_from(&own.statuses);
        }
        both.json.extend_from_slice(&own.json);
        (own.texts.iter()).try_for_each(|finder| both.add_finder(finder.clone()))?;
        Ok(both)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.statuses.is_empty() && !self.read_body()
    }

    #[inline]
    pub(crate) fn read_body(&self) -> bool {
        !self.texts.is_empty() || self.parse_body()
    }

    #[inline]
    pub(crate) fn parse_body(&self) -> bool {
        !self.json.is_empty()
    }

    /// Whether `status` is one of those expected, if any are.
    #[inline]
    pub(crate) fn allow(&self, status: u16) -> Option<bool> {
        let listed = self.statuses.iter().any(|range| range.contains(&status));
        (!self.statuses.is_empty()).then_some(listed)
    }

    /// Each in words, for the result.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let statuses =
            Vec::from_iter(self.statuses.iter().map(|it| match it.start() == it.end() {
                true => it.start().to_string(),
                false => format!("{}xx", it.start() / 100),
            }));
        let shown = |kind, text: &[u8]| match redact::holds_secret(text) {
            true => format!("{kind} {}", redact::REDACTED),
            false => format!("{kind} {}", String::from_utf8_lossy(text)),
        };
        let statuses = (!statuses.is_empty()).then(|| format!("status {}", statuses.join(",")));
        (statuses.into_iter())
            .chain(self.texts.iter().map(move |it| shown("body", it.needle())))
            .chain(
                self.json
                    .iter()
                    .map(move |it| shown("json", it.text.as_bytes())),
            )
    }
}

/// Applies checks to one body after another, as their bytes arrive.
#[derive(Default)]
pub(crate) struct Inspector {
    /// The body so far; or if that is not to be parsed, its end, where a text may have begun.
    buffer: Vec<u8>,
    /// A bit for each text.
    found: u64,
    is_too_large: bool,
}

impl Inspector {
    pub(crate) fn reset(&mut self) {
        self.buffer.clear();
        self.buffer.shrink_to(KEPT);
        (self.found, self.is_too_large) = (0, false);
    }

    pub(crate) fn take(&mut self, checks: &Checks, bytes: &[u8]) {
        let before = self.buffer.len();
        self.buffer.extend_from_slice(bytes);
        let mut overlap = 0;
        for (bit, finder) in checks.texts.iter().enumerate() {
            if self.found & (1 << bit) == 0 {
                let begun = finder.needle().len() - 1;
                let unsearched = &self.buffer[before.saturating_sub(begun)..];
                self.found |= u64::from(finder.find(unsearched).is_some()) << bit;
                overlap = overlap.max(begun);
            }
        }
        self.is_too_large |= self.buffer.len() > MAX_JSON;
        if !checks.parse_body() || self.is_too_large {
            self.buffer
                .drain(..self.buffer.len().saturating_sub(overlap));
        }
    }

    /// The first check that the body failed.
    pub(crate) fn miss(&self, checks: &Checks) -> Option<Miss> {
        if self.found.count_ones() as usize != checks.texts.len() {
            return Some(Miss::Body);
        }
        let holds = || {
            let json = self.buffer.strip_prefix("\u{feff}".as_bytes());
            serde_json::from_slice(json.unwrap_or(&self.buffer))
                .is_ok_and(|body| checks.json.iter().all(|check| check.holds(&body)))
        };
        (checks.parse_body() && (self.is_too_large || !holds())).then_some(Miss::Json)
    }
}

/// Such as `200,404` or `2xx`.
#[derive(Clone, Debug)]
pub(crate) struct Statuses(Vec<RangeInclusive<u16>>);

impl FromStr for Statuses {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |item: &str| match item.trim().to_ascii_lowercase().as_bytes() {
            &[class @ b'1'..=b'5', b'x', b'x'] => {
                let first = u16::from(class - b'0') * 100;
                Some(first..=first + 99)
            }
            _ => match item.trim().parse() {
                Ok(status @ 100..=999) => Some(status..=status),
                _ => None,
            },
        };
        let ranges = text.split(',').map(range).collect::<Option<_>>();
        ranges
            .map(Self)
            .ok_or("expected HTTP statuses, such as 200,404 or 2xx")
    }
}

/// `PATH`, `!PATH` or `PATH==VALUE`, with a path of RFC 9535.
#[derive(Clone, Debug)]
pub(super) struct JsonCheck {
    text: String,
    path: JsonPath,
    test: Test,
}

#[derive(Clone, Debug)]
enum Test {
    Present,
    Absent,
    Equal(Value),
}

impl JsonCheck {
    fn holds(&self, body: &Value) -> bool {
        let found = self.path.query(body);
        let is_equal = |ours: &Value, theirs: &Value| match ours.is_f64() || theirs.is_f64() {
            true => ours.as_f64() == theirs.as_f64(),
            false => ours == theirs,
        };
        match &self.test {
            Test::Present => found.iter().any(|it| !it.is_null()),
            Test::Absent => found.iter().all(|it| it.is_null()),
            Test::Equal(value) => !found.is_empty() && found.iter().all(|it| is_equal(it, value)),
        }
    }
}

impl FromStr for JsonCheck {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        /// The parser of paths takes time that doubles with each level of nesting.
        const MAX_BRACKETS: usize = 8;
        let text = text.trim();
        let depths = text.bytes().scan(0_usize, |depth, byte| {
            *depth += usize::from(matches!(byte, b'[' | b'('));
            *depth = depth.saturating_sub(matches!(byte, b']' | b')').into());
            Some(*depth)
        });
        if depths.max() > Some(MAX_BRACKETS) {
            return Err(format!("a path can nest {MAX_BRACKETS} brackets"));
        }
        // A filter within the path may hold `==` too.
        let compared = text.match_indices("==").find_map(|(at, _)| {
            let path = JsonPath::parse(text[..at].trim_end()).ok()?;
            let value = text[at + 2..].trim_start();
            let value =
                serde_json::from_str(value).unwrap_or_else(|_| value.trim_matches('\'').into());
            Some((path, Test::Equal(value)))
        });
        let (path, test) = match (compared, text.strip_prefix('!')) {
            (Some((path, test)), _) => (Ok(path), test),
            (None, Some(path)) => (JsonPath::parse(path.trim_start()), Test::Absent),
            (None, None) => (JsonPath::parse(text), Test::Present),
        };
        let forms = r#"expected a check such as $.id, $.state=="ok" or !$.errors"#;
        Ok(Self {
            text: text.to_owned(),
            path: path.map_err(|error| format!("{forms}: {error}"))?,
            test,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn miss(checks: &Checks, body: &str, piece: usize) -> Option<Miss> {
        let mut inspector = Inspector::default();
        (body.as_bytes().chunks(piece)).for_each(|bytes| inspector.take(checks, bytes));
        inspector.miss(checks)
    }

    #[test]
    fn texts_are_found_however_the_body_is_cut() {
        let mut checks = Checks::default();
        checks.add_text("needle").unwrap();
        checks.add_text("k").unwrap();
        for piece in 1..20 {
            assert_eq!(miss(&checks, "k neeneedle hay", piece), None);
            assert_eq!(miss(&checks, "k need le hay", piece), Some(Miss::Body));
        }
    }

    #[test]
    fn json_checks_hold_or_miss() {
        let body = r#"{"id":7,"state":"ok","errors":null,"items":[{"n":1},{"n":2}]}"#;
        for (text, holds) in [
            ("$.id", true),
            ("$.errors", false),
            ("!$.errors", true),
            ("!$.id", false),
            ("$.id == 7.0", true),
            (r#"$.id=="7""#, false),
            ("$.state==ok", true),
            ("$.state=='ok'", true),
            ("$.missing==1", false),
            ("$.items[?@.n==2]", true),
            ("$.items[?@.n==2].n==2", true),
            ("$.items[*].n==2", false),
        ] {
            let mut checks = Checks::default();
            checks.add_json(text.parse().unwrap());
            assert_eq!(miss(&checks, body, 5).is_none(), holds, "{text}");
            assert_eq!(miss(&checks, "<html>", 5), Some(Miss::Json));
        }
        for bad in [
            "",
            "id",
            "$.a=1",
            "!$.a==1",
            &format!("${}", "[?@".repeat(40)),
        ] {
            assert!(bad.parse::<JsonCheck>().is_err(), "{bad}");
        }
    }
}
