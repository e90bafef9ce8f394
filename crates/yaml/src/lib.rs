//! YAML and JSON files, read under fixed limits and with errors that point at a line.
//!
//! [`File::parse_yaml`] fills a serde type, and stops at the first mistake. To report every mistake
//! at once, walk the trees of [`Documents`] with a [`Reader`].

mod diagnostic;
mod file;
mod folder;
mod invisible;
mod reader;
mod tree;

pub use diagnostic::{Diagnostic, Diagnostics, Position, Severity, advice, quoted};
pub use file::{File, MAX_BYTES};
pub use folder::{has_resource_extension, read_path};
pub use reader::Reader;
pub use tree::{Documents, Node, SyntaxError, Value};
