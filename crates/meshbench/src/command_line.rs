//! A proxy or a backend that a study file gives as a command.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::tools::Input;

/// Its arguments, variables and configuration may hold placeholders.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CommandLine {
    /// Absolute, or a name to look for.
    pub(crate) program: PathBuf,
    pub(crate) arguments: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    /// The text of the file that `{config}` names.
    pub(crate) config: Option<String>,
    /// That of the study's file.
    pub(crate) dir: PathBuf,
}

impl CommandLine {
    /// Whether any of its texts has the placeholder `{name}`.
    pub(crate) fn uses(&self, name: &str) -> bool {
        let mut texts = (self.arguments.iter().chain(self.env.values())).chain(&self.config);
        texts.any(|text| text.contains(&format!("{{{name}}}")))
    }

    pub(crate) fn input(&'static self) -> Input {
        Input::Program(&self.program)
    }

    pub(crate) fn name(&self) -> String {
        Input::file_name(&self.program)
    }
}

/// Other braces stay, since configuration files are full of them. A value is never filled in again.
pub(crate) fn fill(template: &str, values: &[(&str, String)]) -> String {
    let mut pieces = template.split('{');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = piece.split_once('}').and_then(|(name, rest)| {
            let (_, value) = values.iter().find(|(it, _)| *it == name)?;
            Some([value.as_str(), rest])
        });
        text.extend(known.unwrap_or(["{", piece]));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_are_filled_in_and_only_once() {
        let values = [
            ("dir", "/a {listen}".to_owned()),
            ("listen", "b:1".to_owned()),
        ];
        assert_eq!(
            fill("events {} x {{listen}} {dir}/{listenPort} {", &values),
            "events {} x {b:1} /a {listen}/{listenPort} {"
        );
    }
}
