//! What a study file changes about a proxy that meshbench knows.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overrides {
    /// Absolute, or a name to look for.
    pub(crate) program: Option<PathBuf>,
    /// They take the place of those that meshbench sets.
    pub(crate) env: BTreeMap<String, String>,
    /// A mapping, whose keys take the place of those in the generated configuration.
    pub(crate) config: Option<Value>,
}

impl Overrides {
    pub(crate) fn none() -> &'static Self {
        static NONE: Overrides = Overrides {
            program: None,
            env: BTreeMap::new(),
            config: None,
        };
        &NONE
    }
}
