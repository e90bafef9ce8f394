//! YAML documents as trees that remember where each node was written.
//!
//! Serde stops at a file's first mistake. A tree lets the resource readers report them all.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, Span, StrInput};

use crate::{Diagnostic, Position, Severity, invisible};

/// A policy is 10 levels deep, and its `managedFields` about as many.
const MAX_DEPTH: usize = 64;
/// Bounds the memory of one document's tree, at about 50 bytes a node.
const MAX_NODES: usize = 8_000_000;
/// What aliases may add to a file, in bytes of text plus [`NODE_WEIGHT`] for each node.
const MAX_ALIAS_WEIGHT: usize = 16 << 20;
const NODE_WEIGHT: usize = 16;

/// A value, and where it was written.
#[derive(Clone, Debug)]
pub struct Node<'t> {
    /// For an alias, this is where the alias stands.
    pub position: Position,
    /// What it holds.
    pub value: Value<'t>,
}

/// What a [`Node`] holds, with aliases and `<<` merges resolved.
#[derive(Clone, Debug, Hash)]
pub enum Value<'t> {
    /// Nothing, `~` or `null`.
    Null,
    /// A string, a number or a boolean.
    Scalar {
        /// Its text, with escapes resolved.
        text: Cow<'t, str>,
        /// Whether it has no quotes and no tag, and so may stand for a number or a boolean.
        plain: bool,
    },
    /// A sequence.
    List(Rc<[Node<'t>]>),
    /// Keys and values, in the order written. A key may be repeated.
    Map(Rc<[(Node<'t>, Node<'t>)]>),
}

impl<'t> Node<'t> {
    /// The text of a scalar.
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    /// The value under `key`, if this is a mapping and the value is not null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key)
            .map(|(_, value)| value)
            .filter(|value| !value.is_null())
    }

    /// The first key called `key` and its value, which may be null.
    pub fn entry(&self, key: &str) -> Option<&(Self, Self)> {
        match &self.value {
            Value::Map(entries) => entries.iter().find(|(name, _)| name.text() == Some(key)),
            _ => None,
        }
    }

    /// Whether it is null.
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Whether it is null, `[]` or `{}`.
    pub fn is_empty(&self) -> bool {
        match &self.value {
            Value::Null => true,
            Value::Scalar { .. } => false,
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.is_empty(),
        }
    }
}

/// Hashes what was written, but not where.
impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

/// Why the rest of a text cannot be read: it is not YAML, or is past a limit.
#[derive(Debug)]
pub struct SyntaxError {
    position: Position,
    message: String,
    help: &'static str,
}

impl SyntaxError {
    fn new(position: Position, message: impl Into<String>, help: &'static str) -> Self {
        Self {
            position,
            message: message.into(),
            help,
        }
    }

    /// The error with a snippet of `text`, which is the whole of `file`.
    pub fn diagnostic(self, file: &str, text: &str) -> Diagnostic {
        Diagnostic::new(Severity::Error, file, self.message)
            .at(text, self.position)
            .help(self.help)
    }
}

/// A node, with the size it would have if its aliases were written out.
#[derive(Clone)]
struct Measured<'t> {
    node: Node<'t>,
    weight: usize,
    height: usize,
}

/// The documents of a text, up to and including its first syntax error.
pub struct Documents<'t> {
    text: &'t str,
    parser: Parser<'t, StrInput<'t>>,
    anchors: HashMap<usize, Measured<'t>>,
    alias_weight: usize,
    nodes: usize,
    /// Where the last event began.
    last: Position,
    failed: bool,
}

impl<'t> Iterator for Documents<'t> {
    type Item = Result<Node<'t>, SyntaxError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        self.nodes = 0;
        let document = self.node(0).transpose()?;
        self.failed = document.is_err();
        Some(document.map(|measured| measured.node))
    }
}

impl<'t> Documents<'t> {
    /// Parses `text` as the documents are asked for.
    pub fn new(text: &'t str) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        Self {
            text,
            parser: Parser::new_from_str_with_options(text, options),
            anchors: HashMap::new(),
            alias_weight: 0,
            nodes: 0,
            last: Position::default(),
            failed: false,
        }
    }

    /// The next node, or `None` at the end of the enclosing collection or of the text.
    fn node(&mut self, depth: usize) -> Result<Option<Measured<'t>>, SyntaxError> {
        while let Some((event, position)) = self.event()? {
            let (measured, anchor) = match event {
                Event::Scalar {
                    value,
                    style,
                    anchor_id,
                    tag,
                    ..
                } => {
                    let plain = matches!(style, ScalarStyle::Plain { .. }) && tag.is_none();
                    if plain && invisible::find_in_place_of_space(&value).is_some() {
                        self.refuse_invisible(position, position.offset + position.length)?;
                    }
                    (scalar(value, plain, position), anchor_id)
                }
                Event::SequenceStart { anchor_id, .. } => (
                    self.collection(position, depth, |items| Ok(Value::List(items.into())))?,
                    anchor_id,
                ),
                Event::MappingStart { anchor_id, .. } => {
                    (self.collection(position, depth, mapping)?, anchor_id)
                }
                Event::Alias { anchor_id, .. } => (self.alias(anchor_id, position, depth)?, 0),
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => return Ok(None),
                _ => continue,
            };
            self.nodes += 1;
            if self.nodes > MAX_NODES {
                let message = format!("this document has more than the limit of {MAX_NODES} nodes");
                return Err(SyntaxError::new(
                    position,
                    message,
                    "split it into several documents",
                ));
            }
            if anchor != 0 {
                self.anchors.insert(anchor, measured.clone());
            }
            return Ok(Some(measured));
        }
        Ok(None)
    }

    fn event(&mut self) -> Result<Option<(Event<'t>, Position)>, SyntaxError> {
        match self.parser.next().transpose() {
            Ok(event) => Ok(event.map(|(event, span)| {
                self.last = position(span);
                (event, self.last)
            })),
            Err(error) => {
                let at = Position::find(self.text, error.marker().line(), error.marker().col() + 1);
                // The scanner reads ahead of us, and has a looser limit of its own.
                if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
                    check_depth(usize::MAX, at)?;
                }
                self.refuse_invisible(self.last, at.offset)?;
                let message = format!("not valid YAML: {}", error.info());
                let help =
                    "check the indentation, and quote values that start with `*`, `{` or `[`";
                Err(SyntaxError::new(at, message, help))
            }
        }
    }

    /// Fails on an invisible character from `start` to the end of the line that has the offset `end`,
    /// outside comments. The parser takes it for text, and would complain of something else.
    fn refuse_invisible(&self, start: Position, end: u32) -> Result<(), SyntaxError> {
        let mut offset = self.text.floor_char_boundary(start.offset as usize);
        for (line, row) in (start.line.max(1)..).zip(self.text[offset..].split_inclusive('\n')) {
            if offset > end as usize {
                break;
            }
            if let Some(at) = invisible::find(row).filter(|&at| !has_comment(&row[..at]))
                && let Some(character) = row[at..].chars().next()
                && let Some(name) = invisible::describe(character)
            {
                let position = Position {
                    line,
                    offset: (offset + at) as u32,
                    length: character.len_utf8() as u32,
                };
                let message = format!("the invisible character {name} is not a space to YAML");
                let help = "replace each one with an ordinary space, or delete it; \
                            if it is meant, put the value in quotes";
                return Err(SyntaxError::new(position, message, help));
            }
            offset += row.len();
        }
        Ok(())
    }

    fn collection(
        &mut self,
        position: Position,
        depth: usize,
        build: fn(Vec<Node<'t>>) -> Result<Value<'t>, SyntaxError>,
    ) -> Result<Measured<'t>, SyntaxError> {
        check_depth(depth + 1, position)?;
        let (mut children, mut weight, mut height) = (Vec::new(), NODE_WEIGHT, 1);
        while let Some(child) = self.node(depth + 1)? {
            weight += child.weight;
            height = height.max(child.height + 1);
            children.push(child.node);
        }
        let node = Node {
            position,
            value: build(children)?,
        };
        Ok(Measured {
            node,
            weight,
            height,
        })
    }

    fn alias(
        &mut self,
        id: usize,
        position: Position,
        depth: usize,
    ) -> Result<Measured<'t>, SyntaxError> {
        let Some(mut target) = self.anchors.get(&id).cloned() else {
            let message = "this alias refers to a node that contains it";
            return Err(SyntaxError::new(position, message, "write the value out"));
        };
        check_depth(depth + target.height, position)?;
        self.alias_weight += target.weight;
        if self.alias_weight > MAX_ALIAS_WEIGHT {
            let message = format!(
                "aliases expand past the limit of {} MiB",
                MAX_ALIAS_WEIGHT >> 20
            );
            return Err(SyntaxError::new(
                position,
                message,
                "use fewer aliases, or smaller anchors",
            ));
        }
        target.node.position = position;
        Ok(target)
    }
}

fn has_comment(row: &str) -> bool {
    row.starts_with('#') || row.contains(" #")
}

fn position(span: Span) -> Position {
    let range = span.byte_range().unwrap_or_default();
    Position {
        line: span.start.line() as u32,
        offset: range.start as u32,
        length: range.len() as u32,
    }
}

fn check_depth(depth: usize, position: Position) -> Result<(), SyntaxError> {
    if depth > MAX_DEPTH {
        let message = format!("nested deeper than the limit of {MAX_DEPTH} levels");
        return Err(SyntaxError::new(
            position,
            message,
            "flatten or remove this value",
        ));
    }
    Ok(())
}

fn scalar(text: Cow<'_, str>, plain: bool, position: Position) -> Measured<'_> {
    let weight = NODE_WEIGHT + text.len();
    let value = match &*text {
        "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
        _ => Value::Scalar { text, plain },
    };
    Measured {
        node: Node { position, value },
        weight,
        height: 0,
    }
}

/// Pairs keys with values and applies `<<` merges, which yield to the keys written beside them.
fn mapping(children: Vec<Node<'_>>) -> Result<Value<'_>, SyntaxError> {
    let mut entries = Vec::with_capacity(children.len() / 2);
    let mut merged = Vec::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match (&key.value, &value.value) {
            (Value::Scalar { text, plain: true }, Value::List(maps)) if text == "<<" => {
                merged.extend(maps.iter().cloned());
            }
            (Value::Scalar { text, plain: true }, _) if text == "<<" => merged.push(value),
            _ => entries.push((key, value)),
        }
    }
    if !merged.is_empty() {
        let name = |(key, _): &(Node<'_>, Node<'_>)| key.text().map(str::to_owned);
        let mut taken: HashSet<_> = entries.iter().map(name).collect();
        for node in merged {
            let Value::Map(more) = &node.value else {
                let help = "give it the alias of a mapping";
                return Err(SyntaxError::new(
                    node.position,
                    "`<<` merges only mappings",
                    help,
                ));
            };
            let first = entries.len();
            entries.extend(
                more.iter()
                    .filter(|entry| !taken.contains(&name(entry)))
                    .cloned(),
            );
            taken.extend(entries[first..].iter().map(name));
        }
    }
    Ok(Value::Map(entries.into()))
}
