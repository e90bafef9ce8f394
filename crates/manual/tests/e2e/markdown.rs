//! The manual's pages and their fenced blocks.

use std::fs;
use std::path::PathBuf;

use crate::workspace;

/// Every page, with its text.
pub(crate) fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(workspace().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let readmes = ["README.md", "CHANGELOG.md", "deploy/examples/README.md"]
        .map(|name| workspace().join(name));
    let paths = docs
        .chain(readmes)
        .filter(|path| path.extension().is_some_and(|it| it == "md"));
    paths
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The language and the text of each fenced block.
pub(crate) fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    let fenced = page.split("\n```").skip(1).step_by(2);
    fenced.map(|block| block.split_once('\n').unwrap_or((block, "")))
}

/// The text outside fenced blocks.
pub(crate) fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```").step_by(2)
}

/// A block's lines, with those that end in a backslash joined to the next.
pub(crate) fn lines(block: &str) -> Vec<String> {
    block
        .replace("\\\n", " ")
        .lines()
        .map(str::to_owned)
        .collect()
}
