//! The manual and the command lines, against the built programs.

mod commands;
mod flags;
mod links;
mod markdown;
mod share;

use std::env;
use std::path::{Path, PathBuf};

use culvert_manual::{PROGRAMS, Page};

fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// Where `cargo xtask e2e` has built the programs.
fn bin_dir() -> PathBuf {
    env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .to_owned()
}

fn programs() -> [Page; 3] {
    PROGRAMS.map(|name| Page::read(&[], &bin_dir().join(name)).unwrap())
}
