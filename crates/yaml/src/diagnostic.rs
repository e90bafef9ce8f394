//! Errors and warnings that point into a file.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

/// Diagnostics of each severity kept beyond this many are only counted.
const MAX_KEPT: usize = 1000;
/// Bytes of a line shown on each side of the spot. Minified JSON is one very long line.
const CONTEXT: usize = 100;

/// Whether a [`Diagnostic`] stops the input from being used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The input is refused.
    Error,
    /// The input is valid, but probably does not do what its author meant.
    Warning,
}

/// One problem with a file. `Display` gives several lines, with a snippet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    /// Error or warning.
    pub severity: Severity,
    /// The name of the file.
    pub file: String,
    /// The line, from 1, unless the problem is with the whole file.
    pub line: Option<u32>,
    /// What is wrong.
    pub message: String,
    /// What to do about it.
    pub help: Option<String>,
    excerpt: Option<Excerpt>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Excerpt {
    text: String,
    marked: Range<usize>,
}

impl Diagnostic {
    /// A problem with the whole of `file`.
    pub fn new(severity: Severity, file: &str, message: impl Into<String>) -> Self {
        Self {
            severity,
            file: file.to_owned(),
            line: None,
            message: message.into(),
            help: None,
            excerpt: None,
        }
    }

    /// Adds the advice.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Points at a line, with no snippet.
    pub fn on_line(mut self, line: u32) -> Self {
        self.line = Some(line);
        self
    }

    /// Points at `position` in `text`, which is the whole file.
    pub fn at(mut self, text: &str, position: Position) -> Self {
        let start = text.floor_char_boundary(position.offset as usize);
        if is_near_shared_key(text, start) {
            return self.on_line(position.line);
        }
        let before = &text[text.ceil_char_boundary(start.saturating_sub(CONTEXT))..start];
        let before = before.rsplit(['\n', '\r']).next().unwrap_or_default();
        let after = &text[start..text.floor_char_boundary(start + CONTEXT)];
        let after = after.split(['\n', '\r']).next().unwrap_or_default();
        let length = match position.length {
            // A mapping or list has no extent of its own, so its first word stands for it.
            0 => after.find([':', ' ']).unwrap_or(after.len()),
            length => after.floor_char_boundary(length as usize),
        };
        self.excerpt = Some(Excerpt {
            text: format!("{before}{after}"),
            marked: before.len()..before.len() + length,
        });
        self.on_line(position.line)
    }

    /// The place, the message and the advice on one line, for logs.
    pub fn one_line(&self) -> String {
        let line = self.line.map(|n| format!(":{n}")).unwrap_or_default();
        let help = self
            .help
            .as_ref()
            .map(|h| format!("; {h}"))
            .unwrap_or_default();
        format!("{}{line}: {}{help}", self.file, self.message).replace(char::is_control, " ")
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let mut group = Group::with_title(level.primary_title(&self.message));
        group = match (&self.excerpt, self.line) {
            (Some(excerpt), Some(line)) => group.element(
                Snippet::source(&excerpt.text)
                    .path(&self.file)
                    .line_start(line as usize)
                    .annotation(AnnotationKind::Primary.span(excerpt.marked.clone())),
            ),
            (_, Some(line)) => group.element(Origin::path(&self.file).line(line as usize)),
            (_, None) => group.element(Origin::path(&self.file)),
        };
        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(help));
        }
        f.write_str(&Renderer::plain().render(&[group]))
    }
}

/// Every problem found, in the order of the input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnostics {
    kept: Vec<Diagnostic>,
    errors: usize,
    warnings: usize,
}

impl Diagnostics {
    /// The first thousand errors and the first thousand warnings.
    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.kept.iter()
    }

    /// Whether there is nothing to report.
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// How many errors were found, kept or not.
    pub fn errors(&self) -> usize {
        self.errors
    }

    /// How many warnings were found, kept or not.
    pub fn warnings(&self) -> usize {
        self.warnings
    }

    /// Adds one, after these.
    pub fn push(&mut self, diagnostic: Diagnostic) {
        let count = match diagnostic.severity {
            Severity::Error => &mut self.errors,
            Severity::Warning => &mut self.warnings,
        };
        *count += 1;
        if *count <= MAX_KEPT {
            self.kept.push(diagnostic);
        }
    }

    /// Adds all of `other`, after these.
    pub fn append(&mut self, other: &Self) {
        let (errors, warnings) = (self.errors + other.errors, self.warnings + other.warnings);
        other.iter().for_each(|it| self.push(it.clone()));
        (self.errors, self.warnings) = (errors, warnings);
    }

    /// Frees spare capacity, in a set that will be kept.
    pub fn shrink_to_fit(&mut self) {
        self.kept.shrink_to_fit();
    }

    /// Orders them by file and line.
    pub fn sort(&mut self) {
        self.kept
            .sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    }

    /// Only the errors.
    pub fn without_warnings(mut self) -> Self {
        self.kept
            .retain(|diagnostic| diagnostic.severity == Severity::Error);
        self.warnings = 0;
        self
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        let mut all = Self::default();
        all.push(diagnostic);
        all
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, diagnostic) in self.kept.iter().enumerate() {
            write!(f, "{}{diagnostic}", if i == 0 { "" } else { "\n\n" })?;
        }
        match self.errors + self.warnings - self.kept.len() {
            0 => Ok(()),
            more => write!(f, "\n\nand {more} more that are not shown"),
        }
    }
}

impl std::error::Error for Diagnostics {}

/// A stretch of a file's text. Files are small enough for 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The line on which it starts, from 1.
    pub line: u32,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

impl Position {
    /// The word at a line and column, both from 1.
    pub(crate) fn find(text: &str, line: usize, column: usize) -> Self {
        let line = line.max(1);
        let start: usize = text
            .split_inclusive('\n')
            .take(line - 1)
            .map(str::len)
            .sum();
        let row = text[start..].lines().next().unwrap_or_default();
        let within = row
            .char_indices()
            .nth(column.saturating_sub(1))
            .map_or(row.len(), |(i, _)| i);
        let word = row[within..]
            .split([' ', ',', '}', ']'])
            .next()
            .unwrap_or_default();
        Self {
            line: line as u32,
            offset: (start + within) as u32,
            length: word.trim_end_matches(':').len() as u32,
        }
    }
}

/// Whether a snippet at `offset` could show a JWK of type `oct`, which is an HMAC secret.
fn is_near_shared_key(text: &str, offset: usize) -> bool {
    /// Beyond a snippet's own reach, by more than the length of such a key.
    const REACH: usize = 512;
    let start = text.ceil_char_boundary(offset.saturating_sub(REACH));
    let near = &text[start..text.floor_char_boundary(offset + REACH)];
    near.contains("kty")
        && near
            .split(|c: char| !c.is_alphanumeric())
            .any(|word| word == "oct")
}

/// A user's text, fit to stand in a message: short, and with control characters escaped.
pub fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(CONTEXT)];
    let cut = if shown.len() < text.len() { "..." } else { "" };
    let mut out = String::from("`");
    for character in shown.chars() {
        match character {
            '"' | '\'' | '\\' => out.push(character),
            _ => out.extend(character.escape_debug()),
        }
    }
    out + cut + "`"
}

/// What to say about a word that is not among `known`.
pub fn advice(word: &str, known: &[&str]) -> String {
    match suggest(word, known) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("expected one of: {}", known.join(", ")),
    }
}

/// The known word that `word` is most likely a misspelling of.
fn suggest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    if word.len() > CONTEXT {
        return None;
    }
    let word = word.to_ascii_lowercase();
    known
        .iter()
        .map(|name| {
            (
                strsim::damerau_levenshtein(&word, &name.to_ascii_lowercase()),
                *name,
            )
        })
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}
