//! Tables of string patterns: a hash map for exact values, and tries for prefixes and suffixes.

use foldhash::HashMap;

use super::Atom;
use super::trie::{Prefixes, Suffixes};
use crate::resource::rule::Pattern;

#[derive(Default)]
pub(super) struct Strings {
    exact: HashMap<Box<[u8]>, u32>,
    /// Boxed, since most tables have none and there is a table for each header and claim.
    affixes: Option<Box<(Prefixes, Suffixes)>>,
    non_empty: Option<u32>,
}

impl Strings {
    /// The patterns must be distinct.
    pub(super) fn new<'p>(patterns: impl IntoIterator<Item = (&'p Pattern, u32)>) -> Self {
        let mut table = Self::default();
        let (mut prefixes, mut suffixes) = (Vec::new(), Vec::new());
        for (pattern, id) in patterns {
            let literal = pattern.literal().as_bytes();
            match pattern {
                Pattern::Exact(_) => table.exact.extend([(literal.into(), id)]),
                Pattern::Prefix(_) => prefixes.push((literal.to_vec(), id)),
                Pattern::Suffix(_) => suffixes.push((literal.to_vec(), id)),
                Pattern::NonEmpty => table.non_empty = Some(id),
            }
        }
        if !prefixes.is_empty() || !suffixes.is_empty() {
            table.affixes = Some(Box::new((Prefixes::new(prefixes), Suffixes::new(suffixes))));
        }
        table
    }

    pub(super) fn find(&self, text: &[u8], mut found: impl FnMut(u32)) {
        if let Some(&id) = self.exact.get(text) {
            found(id);
        }
        if let Some(affixes) = &self.affixes {
            affixes.0.find(text, &mut found);
            affixes.1.find(text, &mut found);
        }
        if let Some(id) = self.non_empty.filter(|_| !text.is_empty()) {
            found(id);
        }
    }
}

/// Values made of two patterns that must both match.
pub(super) struct Pairs {
    firsts: Strings,
    seconds: Strings,
    atoms: HashMap<(u32, u32), Atom>,
}

impl Pairs {
    pub(super) fn new<'p>(pairs: impl IntoIterator<Item = (&'p (Pattern, Pattern), Atom)>) -> Self {
        let number = |ids: &mut HashMap<&'p Pattern, u32>, pattern| {
            let next = ids.len() as u32;
            *ids.entry(pattern).or_insert(next)
        };
        let (mut firsts, mut seconds) = Default::default();
        let atoms = pairs
            .into_iter()
            .map(|((first, second), atom)| {
                (
                    (number(&mut firsts, first), number(&mut seconds, second)),
                    atom,
                )
            })
            .collect();
        Self {
            firsts: Strings::new(firsts),
            seconds: Strings::new(seconds),
            atoms,
        }
    }

    pub(super) fn find(&self, first: &str, second: &str, atoms: &mut Vec<Atom>) {
        self.firsts.find(first.as_bytes(), |a| {
            self.seconds
                .find(second.as_bytes(), |b| atoms.extend(self.atoms.get(&(a, b))));
        });
    }
}
