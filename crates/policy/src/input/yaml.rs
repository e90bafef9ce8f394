//! YAML documents as trees that remember where each node was written.
//!
//! Serde stops at a file's first mistake. A tree lets the resource readers report them all.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, Span, StrInput};

use super::{Diagnostic, Position, Severity};

/// A policy is 10 levels deep, and its `managedFields` about as many.
const MAX_DEPTH: usize = 64;
/// Bounds the memory of one document's tree, at about 50 bytes a node.
const MAX_NODES: usize = 8_000_000;
/// What aliases may add to a file, in bytes of text plus [`NODE_WEIGHT`] for each node.
const MAX_ALIAS_WEIGHT: usize = 16 << 20;
const NODE_WEIGHT: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Node<'t> {
    pub position: Position,
    pub value: Value<'t>,
}

#[derive(Clone, Debug, Hash)]
pub(crate) enum Value<'t> {
    Null,
    /// `plain` text has no quotes and no tag, so it may stand for a number or a boolean.
    Scalar {
        text: Cow<'t, str>,
        plain: bool,
    },
    List(Rc<[Node<'t>]>),
    Map(Rc<[(Node<'t>, Node<'t>)]>),
}

impl<'t> Node<'t> {
    pub(crate) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    /// The value under `key`, if this is a mapping and the value is not null.
    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key)
            .map(|(_, value)| value)
            .filter(|value| !value.is_null())
    }

    pub(crate) fn entry(&self, key: &str) -> Option<&(Self, Self)> {
        match &self.value {
            Value::Map(entries) => entries.iter().find(|(name, _)| name.text() == Some(key)),
            _ => None,
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }
}

/// Hashes what was written, but not where.
impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

#[derive(Debug)]
pub(crate) struct Error {
    position: Position,
    message: String,
    help: &'static str,
}

impl Error {
    fn new(position: Position, message: impl Into<String>, help: &'static str) -> Self {
        Self {
            position,
            message: message.into(),
            help,
        }
    }

    pub(crate) fn diagnostic(self, file: &str, text: &str) -> Diagnostic {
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
pub(crate) struct Documents<'t> {
    text: &'t str,
    parser: Parser<'t, StrInput<'t>>,
    anchors: HashMap<usize, Measured<'t>>,
    alias_weight: usize,
    nodes: usize,
    failed: bool,
}

impl<'t> Iterator for Documents<'t> {
    type Item = Result<Node<'t>, Error>;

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
    pub(crate) fn new(text: &'t str) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        Self {
            text,
            parser: Parser::new_from_str_with_options(text, options),
            anchors: HashMap::new(),
            alias_weight: 0,
            nodes: 0,
            failed: false,
        }
    }

    /// The next node, or `None` at the end of the enclosing collection or of the text.
    fn node(&mut self, depth: usize) -> Result<Option<Measured<'t>>, Error> {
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
                return Err(Error::new(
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

    fn event(&mut self) -> Result<Option<(Event<'t>, Position)>, Error> {
        match self.parser.next().transpose() {
            Ok(event) => Ok(event.map(|(event, span)| (event, position(span)))),
            Err(error) => {
                let at = Position::find(self.text, error.marker().line(), error.marker().col() + 1);
                // The scanner reads ahead of us, and has a looser limit of its own.
                if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
                    check_depth(usize::MAX, at)?;
                }
                let message = format!("not valid YAML: {}", error.info());
                let help =
                    "check the indentation, and quote values that start with `*`, `{` or `[`";
                Err(Error::new(at, message, help))
            }
        }
    }

    fn collection(
        &mut self,
        position: Position,
        depth: usize,
        build: fn(Vec<Node<'t>>) -> Result<Value<'t>, Error>,
    ) -> Result<Measured<'t>, Error> {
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
    ) -> Result<Measured<'t>, Error> {
        let Some(mut target) = self.anchors.get(&id).cloned() else {
            let message = "this alias refers to a node that contains it";
            return Err(Error::new(position, message, "write the value out"));
        };
        check_depth(depth + target.height, position)?;
        self.alias_weight += target.weight;
        if self.alias_weight > MAX_ALIAS_WEIGHT {
            let message = format!(
                "aliases expand past the limit of {} MiB",
                MAX_ALIAS_WEIGHT >> 20
            );
            return Err(Error::new(
                position,
                message,
                "use fewer aliases, or smaller anchors",
            ));
        }
        target.node.position = position;
        Ok(target)
    }
}

fn position(span: Span) -> Position {
    let range = span.byte_range().unwrap_or_default();
    Position {
        line: span.start.line() as u32,
        offset: range.start as u32,
        length: range.len() as u32,
    }
}

fn check_depth(depth: usize, position: Position) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        let message = format!("nested deeper than the limit of {MAX_DEPTH} levels");
        return Err(Error::new(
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
fn mapping(children: Vec<Node<'_>>) -> Result<Value<'_>, Error> {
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
                return Err(Error::new(node.position, "`<<` merges only mappings", help));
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
