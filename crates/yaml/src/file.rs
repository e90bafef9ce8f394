//! One file's bytes, and the text and the value that they hold.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use crate::{Diagnostic, Diagnostics, Documents, Position, Severity};

/// The most bytes read from one file, or from all the files of a folder.
pub const MAX_BYTES: usize = 64 << 20;

/// The contents of a file, under the name that messages give it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    /// Usually the path, as the user wrote it.
    pub name: String,
    /// The contents, not yet decoded.
    pub bytes: Vec<u8>,
}

impl File {
    /// Names a buffer.
    pub fn new(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            bytes: bytes.into(),
        }
    }

    /// Reads a file or pipe of at most [`MAX_BYTES`].
    pub fn read(path: &Path) -> Result<Self, Diagnostics> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| {
                bytes.reserve_exact(file.metadata()?.len().min(MAX_BYTES as u64) as usize);
                file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)
            })
            .map_err(|error| unreadable(path, &error))?;
        let file = Self::new(name, bytes);
        file.check_size()?;
        Ok(file)
    }

    /// The contents as text. They are UTF-8, unless a byte-order mark says that they are UTF-16.
    pub fn text(&self) -> Result<Cow<'_, str>, Diagnostics> {
        self.check_size()?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&self.bytes);
        let malformed = || text.find(char::REPLACEMENT_CHARACTER);
        // A YAML parser may take a NUL for the end of the input, and lose every rule after it.
        let Some(at) = is_malformed
            .then(malformed)
            .unwrap_or_else(|| text.find('\0'))
        else {
            return Ok(text);
        };
        let line = 1 + text[..at].matches('\n').count();
        let error = Diagnostic::new(Severity::Error, &self.name, "not UTF-8 or UTF-16 text");
        let help = "save the file as UTF-8; UTF-16 needs a byte-order mark";
        Err(error.on_line(line as u32).help(help).into())
    }

    /// Parses the file as one YAML or JSON document, under the limits of [`Documents`].
    pub fn parse_yaml<T: DeserializeOwned>(&self) -> Result<T, Diagnostics> {
        let text = self.text()?;
        // Our own reader applies the limits, so that every kind of file has the same ones.
        for document in Documents::new(&text) {
            document.map_err(|error| error.diagnostic(&self.name, &text))?;
        }
        let mut options = serde_saphyr::Options::default();
        options.budget = None;
        options.with_snippet = false;
        serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
            let message = in_plain_words(&error);
            match error.location() {
                Some(at) => self.error_at(at.line() as usize, at.column() as usize, message),
                None => self.error(message),
            }
        })
    }

    /// Whether it holds nothing but comments and empty documents.
    pub fn is_blank(&self) -> bool {
        self.text().is_ok_and(|text| {
            Documents::new(&text).all(|document| document.is_ok_and(|node| node.is_empty()))
        })
    }

    /// An error about the file as a whole.
    pub fn error(&self, message: impl Into<String>) -> Diagnostics {
        Diagnostic::new(Severity::Error, &self.name, message).into()
    }

    /// An error with a snippet. Lines and columns count from 1.
    pub fn error_at(&self, line: usize, column: usize, message: impl Into<String>) -> Diagnostics {
        let diagnostic = Diagnostic::new(Severity::Error, &self.name, message);
        match self.text() {
            Ok(text) => diagnostic.at(&text, Position::find(&text, line, column)),
            Err(_) => diagnostic,
        }
        .into()
    }

    fn check_size(&self) -> Result<(), Diagnostics> {
        if self.bytes.len() > MAX_BYTES {
            return Err(too_large(&self.name));
        }
        Ok(())
    }
}

/// The parser names its own events and types, where a user needs to know what to write.
fn in_plain_words(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{InvalidScalar, Unexpected};
    let wanted = match error.original_error() {
        InvalidScalar { ty: "boolean", .. } => "true or false",
        InvalidScalar { ty, .. } if ty.starts_with('u') => {
            "a whole number that is neither negative nor too large"
        }
        InvalidScalar { ty, .. } if ty.starts_with('i') => "a whole number",
        InvalidScalar { ty, .. } if ty.starts_with('f') => "a number",
        Unexpected { expected, .. } if expected.starts_with("sequence start") => {
            "a list, such as [a, b]"
        }
        Unexpected { expected, .. } if expected.starts_with("mapping start") => {
            "a mapping, such as {key: value}"
        }
        Unexpected { expected, .. } if expected.ends_with("scalar") => {
            "one value, and not a list or a mapping"
        }
        _ => {
            return UserMessageFormatter
                .format_message(error.without_snippet())
                .into();
        }
    };
    format!("expected {wanted}")
}

pub(crate) fn unreadable(path: &Path, error: &std::io::Error) -> Diagnostics {
    let message = format!("cannot be read: {error}");
    Diagnostic::new(Severity::Error, &path.display().to_string(), message)
        .help("check the path and its permissions")
        .into()
}

pub(crate) fn too_large(name: &str) -> Diagnostics {
    let message = format!("larger than the limit of {} MiB", MAX_BYTES >> 20);
    Diagnostic::new(Severity::Error, name, message)
        .help("leave out what this proxy's workloads do not need")
        .into()
}
