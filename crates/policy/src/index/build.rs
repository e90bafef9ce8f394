//! Builds the vocabulary and the trees, in time and memory linear in the size of the rules.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::forest::{AtomSet, Conjunction, Edge, Forest, Node, NodeId, SetId, Term, part};
use super::{Atom, RuleId, Vocabulary};
use crate::resource::rule::{Attribute, Clause, Condition, Layer, Rule, Value};

/// A rule's clauses are multiplied out into at most this many conjunctions.
const MAX_CONJUNCTIONS: usize = 8;
/// So few candidates are checked faster than they are divided.
const LEAF_SIZE: usize = 2;
const MAX_DEPTH: usize = 6;
/// A conjunction anchored on P values, and below each on Q more, is filed P x Q times. That is
/// allowed up to this many times the number of its values, which keeps the whole linear.
const COPIES_PER_VALUE: usize = 16;

type Terms = SmallVec<[Term; 2]>;

#[derive(Default)]
pub(crate) struct Builder<'r> {
    atoms: HashMap<&'r Attribute, HashMap<&'r Value, Atom>>,
    /// How many of the conditions so far name each atom.
    uses: Vec<u32>,
    sets: Vec<Rc<[Atom]>>,
    set_ids: HashMap<Rc<[Atom]>, SetId>,
    clauses: HashMap<Vec<Terms>, Term>,
    forest: Forest,
}

/// A conjunction on its way down a tree.
#[derive(Clone)]
struct Item {
    conjunction: Conjunction,
    /// A bit for each of its first 32 terms that an ancestor has already divided on.
    used: u32,
    /// How many more times it may be copied.
    budget: usize,
}

impl<'r> Builder<'r> {
    /// Adds a tree of rules, given in ascending order, without their conditions above `Layer`.
    pub(crate) fn tree(
        &mut self,
        rules: impl Iterator<Item = (RuleId, &'r Rule, Layer)>,
    ) -> Option<NodeId> {
        let mut conjunctions = Vec::new();
        for (id, rule, layer) in rules {
            conjunctions.extend(
                self.multiply_out(rule, layer)
                    .into_iter()
                    .map(|terms| (id, terms)),
            );
        }
        (!conjunctions.is_empty()).then(|| self.root(&conjunctions))
    }

    pub(crate) fn finish(mut self) -> (Vocabulary, Forest) {
        let mut vocabulary = Vocabulary::default();
        for (attribute, values) in &self.atoms {
            vocabulary.add(attribute, values);
        }
        self.forest.sets = self.sets.iter().map(|atoms| AtomSet::new(atoms)).collect();
        self.forest.nodes.shrink_to_fit();
        self.forest.candidates.shrink_to_fit();
        self.forest.terms.shrink_to_fit();
        (vocabulary, self.forest)
    }

    fn multiply_out(&mut self, rule: &'r Rule, layer: Layer) -> Vec<Terms> {
        let mut conjunctions = vec![Terms::new()];
        for clause in &rule.clauses {
            let mut entries = self.entries(clause, layer);
            if entries.len() * conjunctions.len() > MAX_CONJUNCTIONS {
                entries = vec![Terms::from_slice(&[self.wide_clause(entries)])];
            }
            if let [entry] = &entries[..] {
                conjunctions
                    .iter_mut()
                    .for_each(|terms| terms.extend_from_slice(entry));
            } else {
                let pairs = conjunctions
                    .iter()
                    .flat_map(|terms| entries.iter().map(move |entry| (terms, entry)));
                conjunctions = pairs
                    .map(|(terms, entry)| terms.iter().chain(entry).copied().collect())
                    .collect();
            }
        }
        conjunctions
    }

    fn entries(&mut self, clause: &'r Clause, layer: Layer) -> Vec<Terms> {
        let mut entries = Vec::with_capacity(clause.entries.len());
        for entry in &clause.entries {
            let kept = entry
                .conditions
                .iter()
                .filter(|condition| condition.attribute.layer() <= layer);
            let terms: Terms = kept.map(|condition| self.term(condition)).collect();
            if terms.is_empty() {
                return vec![terms];
            }
            entries.push(terms);
        }
        entries
    }

    fn term(&mut self, condition: &'r Condition) -> Term {
        let known = self.atoms.entry(&condition.attribute).or_default();
        let mut atoms = Vec::with_capacity(condition.values.len());
        for value in &condition.values {
            let atom = *known.entry(value).or_insert_with(|| {
                self.uses.push(0);
                self.uses.len() as Atom - 1
            });
            self.uses[atom as usize] += 1;
            atoms.push(atom);
        }
        let set = self.set(atoms);
        if condition.negated {
            Term::NoneOf(set)
        } else {
            Term::AnyOf(set)
        }
    }

    fn set(&mut self, mut atoms: Vec<Atom>) -> SetId {
        atoms.sort_unstable();
        atoms.dedup();
        *self
            .set_ids
            .entry(atoms.into())
            .or_insert_with_key(|atoms| {
                self.sets.push(atoms.clone());
                self.sets.len() as SetId - 1
            })
    }

    fn wide_clause(&mut self, entries: Vec<Terms>) -> Term {
        if let Some(term) = self.clauses.get(&entries) {
            return *term;
        }
        let rarest = |terms: &Terms| {
            let sets = terms.iter().filter_map(|term| self.anchor(*term));
            sets.min_by_key(|atoms| atoms.iter().map(|&atom| self.uses[atom as usize]).max())
        };
        let anchors: Option<Vec<_>> = entries.iter().map(rarest).collect();
        let anchor = anchors
            .map(|sets| sets.concat())
            .map(|atoms| self.set(atoms));
        let conjunctions: Vec<_> = entries.iter().map(|terms| (0, terms.clone())).collect();
        let term = Term::Clause {
            root: self.root(&conjunctions),
            anchor,
        };
        self.clauses.insert(entries, term);
        term
    }

    /// The atoms of which `term` needs at least one.
    fn anchor(&self, term: Term) -> Option<&[Atom]> {
        match term {
            Term::AnyOf(set)
            | Term::Clause {
                anchor: Some(set), ..
            } => Some(&self.sets[set as usize]),
            Term::NoneOf(_) | Term::Clause { anchor: None, .. } => None,
        }
    }

    /// The atoms that each make `term` false.
    fn vetoes(&self, term: Term) -> Option<&[Atom]> {
        match term {
            Term::NoneOf(set) => Some(&self.sets[set as usize]),
            Term::AnyOf(_) | Term::Clause { .. } => None,
        }
    }

    fn root(&mut self, conjunctions: &[(RuleId, Terms)]) -> NodeId {
        let mut seen = HashSet::default();
        let mut items = Vec::with_capacity(conjunctions.len());
        // A repeat of an earlier conjunction can never be the first to match.
        for (rule, terms) in conjunctions.iter().filter(|(_, terms)| seen.insert(terms)) {
            let sets = terms
                .iter()
                .filter_map(|term| self.anchor(*term).or(self.vetoes(*term)));
            let budget = COPIES_PER_VALUE * sets.map(<[Atom]>::len).sum::<usize>();
            let terms = append(&mut self.forest.terms, terms.iter().copied());
            items.push(Item {
                conjunction: Conjunction { rule: *rule, terms },
                used: 0,
                budget,
            });
        }
        self.node(items, 0)
    }

    fn node(&mut self, mut items: Vec<Item>, depth: usize) -> NodeId {
        let first = items
            .first()
            .map_or(RuleId::MAX, |item| item.conjunction.rule);
        let (mut edges, mut guards) = (Vec::new(), Vec::new());
        if depth == 0 || (items.len() > LEAF_SIZE && depth < MAX_DEPTH) {
            let anchored = self.take_anchored(&mut items);
            edges = self.children(anchored, depth);
            if items.len() > LEAF_SIZE {
                let guarded = self.take_guarded(&mut items);
                guards = self.children(guarded, depth);
                guards.sort_by_key(|&(_, edge)| self.forest.first(edge));
            }
        }
        let forest = &mut self.forest;
        let id = forest.nodes.len() as NodeId;
        forest.nodes.push(Node {
            first,
            candidates: append(
                &mut forest.candidates,
                items.into_iter().map(|item| item.conjunction),
            ),
            guards: append(&mut forest.guards, guards),
            has_edges: !edges.is_empty(),
        });
        forest
            .edges
            .extend(edges.into_iter().map(|(atom, child)| ((id, atom), child)));
        id
    }

    fn children(&mut self, mut filed: Vec<(Atom, Item)>, depth: usize) -> Vec<(Atom, Edge)> {
        filed.sort_by_key(|(atom, _)| *atom);
        let mut children = Vec::new();
        let mut previous: Option<(&[(Atom, Item)], Edge)> = None;
        for group in filed.chunk_by(|a, b| a.0 == b.0) {
            let (_, first) = &group[0];
            let child = match previous {
                _ if self.is_settled(first) => Edge::Rule(first.conjunction.rule),
                // The values of one condition are neighbours, and mostly lead to the same rules.
                Some((items, child)) if are_same(items, group) => child,
                _ => Edge::Node(self.node(
                    group.iter().map(|(_, item)| item.clone()).collect(),
                    depth + 1,
                )),
            };
            previous = Some((group, child));
            children.push((group[0].0, child));
        }
        children
    }

    /// Whether reaching `item` proves all its terms. A wide clause's anchor or one veto proves nothing.
    fn is_settled(&self, item: &Item) -> bool {
        let terms = part(&self.forest.terms, &item.conjunction.terms);
        item.used.count_ones() as usize == terms.len()
            && terms.iter().all(|term| matches!(term, Term::AnyOf(_)))
    }

    /// Files each item under every atom of the term that the fewest other items share.
    fn take_anchored(&self, items: &mut Vec<Item>) -> Vec<(Atom, Item)> {
        let shares = self.shares(items, Self::anchor);
        let mut filed = Vec::new();
        items.retain(|item| {
            let crowding =
                |atoms: &[Atom]| (atoms.iter().map(|atom| shares[atom]).max(), atoms.len());
            let best = self
                .unused(item, Self::anchor)
                .min_by_key(|(_, atoms)| crowding(atoms));
            let Some((bit, atoms)) = best else {
                return true;
            };
            let item = Item {
                used: item.used | bit,
                budget: item.budget / atoms.len(),
                ..item.clone()
            };
            filed.extend(atoms.iter().map(|&atom| (atom, item.clone())));
            false
        });
        filed
    }

    /// Files each item under the atom that rules out the most items along with it.
    fn take_guarded(&self, items: &mut Vec<Item>) -> Vec<(Atom, Item)> {
        let shares = self.shares(items, Self::vetoes);
        let mut filed = Vec::new();
        items.retain(|item| {
            let atoms = self
                .unused(item, Self::vetoes)
                .flat_map(|(bit, atoms)| atoms.iter().map(move |atom| (bit, *atom)));
            let best = atoms.min_by_key(|(_, atom)| (Reverse(shares[atom]), *atom));
            let Some((bit, atom)) = best.filter(|(_, atom)| shares[atom] > LEAF_SIZE) else {
                return true;
            };
            filed.push((
                atom,
                Item {
                    used: item.used | bit,
                    ..item.clone()
                },
            ));
            false
        });
        filed
    }

    fn shares(&self, items: &[Item], atoms_of: AtomsOf<'r>) -> HashMap<Atom, usize> {
        let mut shares = HashMap::default();
        for (_, atoms) in items.iter().flat_map(|item| self.unused(item, atoms_of)) {
            atoms
                .iter()
                .for_each(|&atom| *shares.entry(atom).or_default() += 1);
        }
        shares
    }

    /// The terms that `item` can still be divided on: the bit of each, and its atoms.
    fn unused(&self, item: &Item, atoms_of: AtomsOf<'r>) -> impl Iterator<Item = (u32, &[Atom])> {
        let bits = (0..u32::BITS).map(|position| 1 << position);
        bits.zip(part(&self.forest.terms, &item.conjunction.terms))
            .filter(|(bit, _)| item.used & bit == 0)
            .filter_map(move |(bit, term)| Some((bit, atoms_of(self, *term)?)))
            .filter(|(_, atoms)| atoms.len() <= item.budget)
    }
}

type AtomsOf<'r> = for<'b> fn(&'b Builder<'r>, Term) -> Option<&'b [Atom]>;

fn are_same(these: &[(Atom, Item)], those: &[(Atom, Item)]) -> bool {
    let identity = |(_, item): &(Atom, Item)| item.conjunction.terms.clone();
    these.iter().map(identity).eq(those.iter().map(identity))
}

fn append<T>(all: &mut Vec<T>, more: impl IntoIterator<Item = T>) -> Range<u32> {
    let start = all.len() as u32;
    all.extend(more);
    start..all.len() as u32
}
