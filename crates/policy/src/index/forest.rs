//! Decision trees that lead from a request's atoms to the rules worth checking.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::{Atom, RuleId};

pub(crate) type NodeId = u32;
pub(super) type SetId = u32;

/// Several trees in shared storage. Each is known by its root.
#[derive(Default)]
pub(crate) struct Forest {
    pub(super) nodes: Vec<Node>,
    /// Where to go from a node when an atom is true.
    pub(super) edges: HashMap<(NodeId, Atom), Edge>,
    /// Where to go when an atom is false, for rules that have only negations left.
    pub(super) guards: Vec<(Atom, Edge)>,
    pub(super) candidates: Vec<Conjunction>,
    pub(super) terms: Vec<Term>,
    pub(super) sets: Vec<AtomSet>,
}

#[derive(Clone, Copy)]
pub(super) enum Edge {
    /// The atoms on the way here are all that this rule asks for, so nothing more need be read.
    Rule(RuleId),
    Node(NodeId),
}

pub(super) struct Node {
    /// The lowest rule at or below this node.
    pub first: RuleId,
    /// Checked one by one, in rule order.
    pub candidates: Range<u32>,
    pub guards: Range<u32>,
    pub has_edges: bool,
}

/// One way in which a rule can match: all of these terms.
#[derive(Clone)]
pub(super) struct Conjunction {
    pub rule: RuleId,
    pub terms: Range<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Term {
    AnyOf(SetId),
    NoneOf(SetId),
    /// A clause with too many entries to multiply out. It has a tree of its own, and cannot hold
    /// without one of the `anchor` atoms.
    Clause {
        root: NodeId,
        anchor: Option<SetId>,
    },
}

pub(super) enum AtomSet {
    One(Atom),
    Few(Box<[Atom]>),
    Many(Box<HashSet<Atom>>),
}

impl Forest {
    /// The lowest rule in any of the trees that matches a request with these sorted atoms.
    pub(crate) fn first_match(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        atoms: &[Atom],
    ) -> Option<RuleId> {
        let mut best = RuleId::MAX;
        for root in roots {
            self.search(root, atoms, &mut best);
        }
        (best != RuleId::MAX).then_some(best)
    }

    fn search(&self, id: NodeId, atoms: &[Atom], best: &mut RuleId) {
        let node = &self.nodes[id as usize];
        if node.first >= *best {
            return;
        }
        for candidate in part(&self.candidates, &node.candidates) {
            if candidate.rule >= *best {
                break;
            }
            #[cfg(test)]
            tests::CHECKED.set(tests::CHECKED.get() + 1);
            if part(&self.terms, &candidate.terms)
                .iter()
                .all(|term| self.holds(*term, atoms))
            {
                *best = candidate.rule;
            }
        }
        if node.has_edges {
            for &atom in atoms {
                if let Some(&edge) = self.edges.get(&(id, atom)) {
                    self.follow(edge, atoms, best);
                }
            }
        }
        for &(atom, edge) in part(&self.guards, &node.guards) {
            if self.first(edge) >= *best {
                break;
            }
            if !contains(atoms, atom) {
                self.follow(edge, atoms, best);
            }
        }
    }

    fn follow(&self, edge: Edge, atoms: &[Atom], best: &mut RuleId) {
        match edge {
            Edge::Rule(rule) => *best = rule.min(*best),
            Edge::Node(child) => self.search(child, atoms, best),
        }
    }

    /// The lowest rule that `edge` can lead to.
    pub(super) fn first(&self, edge: Edge) -> RuleId {
        match edge {
            Edge::Rule(rule) => rule,
            Edge::Node(child) => self.nodes[child as usize].first,
        }
    }

    fn holds(&self, term: Term, atoms: &[Atom]) -> bool {
        match term {
            Term::AnyOf(set) => self.sets[set as usize].meets(atoms),
            Term::NoneOf(set) => !self.sets[set as usize].meets(atoms),
            Term::Clause { root, .. } => self.first_match([root], atoms).is_some(),
        }
    }
}

impl AtomSet {
    pub(super) fn new(atoms: &[Atom]) -> Self {
        match atoms {
            [atom] => Self::One(*atom),
            _ if atoms.len() <= 4 => Self::Few(atoms.into()),
            _ => Self::Many(Box::new(atoms.iter().copied().collect())),
        }
    }

    fn meets(&self, atoms: &[Atom]) -> bool {
        match self {
            Self::One(atom) => contains(atoms, *atom),
            Self::Few(few) => few.iter().any(|&atom| contains(atoms, atom)),
            Self::Many(many) => atoms.iter().any(|atom| many.contains(atom)),
        }
    }
}

fn contains(sorted: &[Atom], atom: Atom) -> bool {
    sorted.binary_search(&atom).is_ok()
}

pub(super) fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}

#[cfg(test)]
mod tests;
