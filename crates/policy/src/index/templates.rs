//! Path templates, as a tree with an edge for each segment.
//!
//! Only literals may follow `{**}`. They are stored last first, and matched from the path's end.

use foldhash::HashMap;

use super::Atom;
use crate::resource::rule::{ANY_SEGMENTS, ONE_SEGMENT, is_segment_byte};

pub(super) struct Templates {
    nodes: Vec<Node>,
    literals: HashMap<Box<[u8]>, u32>,
    /// From a node and a literal to a node.
    edges: HashMap<(u32, u32), u32>,
}

#[derive(Default)]
struct Node {
    atom: Option<Atom>,
    one: Option<u32>,
    any: Option<u32>,
    has_literals: bool,
}

impl Templates {
    /// `None` if there are no templates.
    pub(super) fn new<'t>(templates: impl IntoIterator<Item = (&'t str, Atom)>) -> Option<Self> {
        let mut tree = Self {
            nodes: vec![Node::default()],
            literals: HashMap::default(),
            edges: HashMap::default(),
        };
        for (template, atom) in templates {
            let mut segments: Vec<_> = template.split('/').skip(1).collect();
            if let Some(any) = segments.iter().position(|segment| *segment == ANY_SEGMENTS) {
                segments[any + 1..].reverse();
            }
            let end = segments
                .iter()
                .fold(0, |node, segment| tree.add(node, segment));
            tree.nodes[end as usize].atom = Some(atom);
        }
        (tree.nodes.len() > 1).then_some(tree)
    }

    fn add(&mut self, parent: u32, segment: &str) -> u32 {
        let fresh = self.nodes.len() as u32;
        let node = &mut self.nodes[parent as usize];
        let child = *match segment {
            ONE_SEGMENT => node.one.get_or_insert(fresh),
            ANY_SEGMENTS => node.any.get_or_insert(fresh),
            _ => {
                node.has_literals = true;
                let next = self.literals.len() as u32;
                let literal = *self
                    .literals
                    .entry(segment.as_bytes().into())
                    .or_insert(next);
                self.edges.entry((parent, literal)).or_insert(fresh)
            }
        };
        if child == fresh {
            self.nodes.push(Node::default());
        }
        child
    }

    pub(super) fn find(&self, path: &[u8], atoms: &mut Vec<Atom>) {
        let before = atoms.len();
        if let Some(segments) = path.strip_prefix(b"/") {
            self.descend(0, segments, atoms);
        }
        // Neither a literal nor an operator matches any other byte.
        if atoms.len() > before
            && !path
                .iter()
                .all(|&byte| byte == b'/' || is_segment_byte(byte))
        {
            atoms.truncate(before);
        }
    }

    /// `segments` is the rest of the path, which holds at least one segment, even if an empty one.
    fn descend(&self, id: u32, segments: &[u8], atoms: &mut Vec<Atom>) {
        let node = &self.nodes[id as usize];
        if let Some(any) = node.any {
            self.ascend(any, segments, atoms);
        }
        let slash = segments.iter().position(|&byte| byte == b'/');
        let segment = &segments[..slash.unwrap_or(segments.len())];
        let one = node.one.filter(|_| !segment.is_empty());
        for child in [self.child(id, segment), one].into_iter().flatten() {
            match slash {
                Some(slash) => self.descend(child, &segments[slash + 1..], atoms),
                None => atoms.extend(self.nodes[child as usize].atom),
            }
        }
    }

    /// Takes literals off the end of `segments`, always leaving one segment for `{**}`.
    fn ascend(&self, mut id: u32, mut segments: &[u8], atoms: &mut Vec<Atom>) {
        atoms.extend(self.nodes[id as usize].atom);
        while let Some(slash) = segments.iter().rposition(|&byte| byte == b'/')
            && let Some(child) = self.child(id, &segments[slash + 1..])
        {
            (id, segments) = (child, &segments[..slash]);
            atoms.extend(self.nodes[id as usize].atom);
        }
    }

    fn child(&self, id: u32, segment: &[u8]) -> Option<u32> {
        self.nodes[id as usize].has_literals.then_some(())?;
        self.edges.get(&(id, *self.literals.get(segment)?)).copied()
    }
}
