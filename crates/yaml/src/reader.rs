//! Typed access to a YAML tree that records each mistake and carries on.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Diagnostic, Diagnostics, Node, Position, Severity, Value, advice, invisible, quoted};

/// Reads values from the [`Node`]s of one file.
pub struct Reader<'a> {
    /// The name of the file.
    pub file: Arc<str>,
    /// The text that the nodes were parsed from.
    pub text: &'a str,
    /// Where the mistakes go.
    pub diagnostics: &'a mut Diagnostics,
}

impl Reader<'_> {
    /// Records an error at a node.
    pub fn error(&mut self, at: &Node<'_>, message: impl Into<String>, help: impl Into<String>) {
        let diagnostic = self.describe(Severity::Error, at.position, message, help);
        self.diagnostics.push(diagnostic);
    }

    /// Records a warning at a node.
    pub fn warn(&mut self, at: &Node<'_>, message: impl Into<String>, help: impl Into<String>) {
        let diagnostic = self.describe(Severity::Warning, at.position, message, help);
        self.diagnostics.push(diagnostic);
    }

    /// A diagnostic with its snippet, which is not recorded.
    pub fn describe(
        &self,
        severity: Severity,
        at: Position,
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Diagnostic {
        Diagnostic::new(severity, &self.file, message)
            .at(self.text, at)
            .help(help)
    }

    /// Checks that `node` is a mapping with no keys but `known`.
    pub fn fields(&mut self, node: &Node<'_>, what: &str, known: &[&str]) -> bool {
        let errors = self.diagnostics.errors();
        for (name, key, _) in self.entries(node, what) {
            if !known.contains(&name) {
                let message = format!("unknown field {} in {what}", quoted(name));
                self.error(key, message, advice(name, known));
            }
        }
        self.diagnostics.errors() == errors
    }

    /// The names, keys and values of a mapping.
    pub fn entries<'n, 't>(
        &mut self,
        node: &'n Node<'t>,
        what: &str,
    ) -> Vec<(&'n str, &'n Node<'t>, &'n Node<'t>)> {
        let Value::Map(entries) = &node.value else {
            self.mismatch(
                node,
                what,
                "a mapping",
                "write `name: value` lines under it, or `{}`",
            );
            return Vec::new();
        };
        let mut seen = HashSet::with_hasher(foldhash::fast::RandomState::default());
        let mut named = Vec::with_capacity(entries.len());
        for (key, value) in entries.iter() {
            match key.text() {
                Some(name) if entries.len() == 1 || seen.insert(name) => {
                    named.push((name, key, value))
                }
                Some(name) => {
                    let help = match name {
                        "apiVersion" | "kind" | "metadata" => {
                            "separate resources with a `---` line"
                        }
                        _ => "merge the two, or start a new list item with a dash",
                    };
                    self.error(
                        key,
                        format!("{} is given twice in {what}", quoted(name)),
                        help,
                    );
                }
                None => {
                    let help = "if this is a Helm template, render it first with `helm template`";
                    self.mismatch(key, "a key", "a string", help);
                }
            }
        }
        named
    }

    /// The list under `key`, which is empty if there is none.
    pub fn list<'n, 't>(&mut self, parent: &'n Node<'t>, key: &str) -> &'n [Node<'t>] {
        match parent.get(key) {
            Some(Node {
                value: Value::List(items),
                ..
            }) => items,
            Some(other) => {
                let help = "put it in brackets, or start each item with a dash";
                self.mismatch(other, &format!("`{key}`"), "a list", help);
                &[]
            }
            None => &[],
        }
    }

    /// The non-empty strings of the list under `key`, each with its node.
    pub fn words<'n, 't>(
        &mut self,
        parent: &'n Node<'t>,
        key: &str,
    ) -> Vec<(&'n str, &'n Node<'t>)> {
        let items = self.list(parent, key);
        items
            .iter()
            .filter_map(|item| Some((self.word(item, key)?, item)))
            .collect()
    }

    /// The non-empty string under `key`, which must be there.
    pub fn required<'n>(&mut self, parent: &'n Node<'_>, key: &str) -> Option<&'n str> {
        let Some(node) = parent.get(key) else {
            self.error(parent, format!("`{key}` is missing"), "add it");
            return None;
        };
        self.word(node, key)
    }

    /// The string under `key`, if there is one.
    pub fn optional<'n>(&mut self, parent: &'n Node<'_>, key: &str) -> Option<&'n str> {
        self.string(parent.get(key)?, key)
    }

    /// The non-empty string in `node`, which is a value of `key`.
    pub fn word<'n>(&mut self, node: &'n Node<'_>, key: &str) -> Option<&'n str> {
        let text = self.string(node, key)?;
        if text.is_empty() {
            self.error(
                node,
                format!("empty value in {}", quoted(key)),
                "fill it in or remove it",
            );
            return None;
        }
        Some(text)
    }

    /// Like Kubernetes, this refuses a bare number or boolean where a string belongs.
    pub fn string<'n>(&mut self, node: &'n Node<'_>, key: &str) -> Option<&'n str> {
        let help = match &node.value {
            Value::Scalar { text, plain } if !plain || literal_kind(text).is_none() => {
                let found = invisible::find(text).and_then(|at| text[at..].chars().next());
                if let Some(name) = found.and_then(invisible::describe) {
                    let message = format!("this value holds the invisible character {name}");
                    self.warn(node, message, "delete it, unless it is meant");
                }
                return Some(text);
            }
            Value::Scalar { text, .. } => format!("put it in quotes: \"{text}\""),
            Value::Null => "fill it in or remove it".into(),
            _ => "put it in quotes if it is meant as text".into(),
        };
        self.mismatch(
            node,
            &format!("a value of {}", quoted(key)),
            "a string",
            &help,
        );
        None
    }

    /// The boolean under `key`, if there is one.
    pub fn boolean(&mut self, parent: &Node<'_>, key: &str) -> Option<bool> {
        let node = parent.get(key)?;
        if let Value::Scalar { text, plain: true } = &node.value {
            match text.to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" => return Some(true),
                "false" | "no" | "off" => return Some(false),
                _ => {}
            }
        }
        self.mismatch(
            node,
            &format!("`{key}`"),
            "a boolean",
            "write true or false, without quotes",
        );
        None
    }

    /// The option that the string under `key` names.
    pub fn choice<T: Copy>(
        &mut self,
        parent: &Node<'_>,
        key: &str,
        options: &[(&str, T)],
    ) -> Option<T> {
        let node = parent.get(key)?;
        let text = self.string(node, key)?;
        let found = options.iter().find(|(name, _)| *name == text);
        if found.is_none() {
            let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
            self.error(
                node,
                format!("unknown {key} {}", quoted(text)),
                advice(text, &names),
            );
        }
        found.map(|(_, option)| *option)
    }

    fn mismatch(&mut self, node: &Node<'_>, what: &str, wanted: &str, help: &str) {
        let found = match &node.value {
            Value::Null => "nothing",
            Value::Scalar { text, plain } => {
                literal_kind(text).filter(|_| *plain).unwrap_or("a string")
            }
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        self.error(
            node,
            format!("{what} must be {wanted}, but this is {found}"),
            help,
        );
    }
}

/// What YAML takes unquoted text for, unless that is a string.
fn literal_kind(text: &str) -> Option<&'static str> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let numeric = digits.starts_with(|c: char| c.is_ascii_digit() || c == '.');
    match text {
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => Some("a boolean"),
        _ if numeric && text.parse::<f64>().is_ok_and(f64::is_finite) => Some("a number"),
        _ => None,
    }
}
