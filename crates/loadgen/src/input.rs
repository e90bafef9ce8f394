//! Reading the files that flags name.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, ensure};

/// Each is held in memory, and `/dev/zero` is a file too.
pub(crate) const MAX_FILE: u64 = 1 << 30;

static READ: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// The files read so far, which no output may replace.
pub(crate) fn paths() -> Vec<PathBuf> {
    READ.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .iter()
        .cloned()
        .collect()
}

pub(crate) fn bytes(path: &str) -> anyhow::Result<Vec<u8>> {
    READ.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(path.into());
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| {
        bytes.reserve(file.metadata()?.len().min(MAX_FILE) as usize);
        file.take(MAX_FILE).read_to_end(&mut bytes)
    });
    let length = read.with_context(|| format!("cannot read {path}"))?;
    ensure!((length as u64) < MAX_FILE, "{path} must be under 1 GiB");
    Ok(bytes)
}

/// A file in UTF-8, or in UTF-16 with a byte-order mark.
pub(crate) fn text(path: &str) -> anyhow::Result<String> {
    let bytes = bytes(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let is_foreign = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    let Some(at) = text.find(is_foreign) else {
        return Ok(text.into_owned());
    };
    let line = text[..at].matches('\n').count() + 1;
    anyhow::bail!("{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
}

/// The lines of `text` and their numbers, whatever ends them, without the space around them.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let lines = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(lines.map(move |line| line.trim_matches(is_blank)))
}
