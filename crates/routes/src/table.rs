//! The routes of one service's port, indexed by path.

use std::sync::Arc;

use culvert_proto::head::Head;
use foldhash::HashMap;

use crate::matches::{Match, PathMatch};
use crate::rule::Rule;

/// In order of precedence.
type Entries = Vec<(Match, Arc<Rule>)>;

/// Finds a request's rule. That takes one look-up for its path and one for each of its prefixes,
/// however many routes there are. Only those with the same path, and expressions, are tried in turn.
#[derive(Debug, Default)]
pub struct RouteTable {
    exact: HashMap<Box<[u8]>, Entries>,
    prefixes: HashMap<Box<[u8]>, Entries>,
    longest_prefix: usize,
    expressions: Entries,
}

/// The rule for a request.
#[derive(Debug, Clone, Copy)]
pub struct Found<'t> {
    /// What is done with it.
    pub rule: &'t Rule,
    /// The length of the prefix that matched, or 0.
    pub prefix: usize,
}

impl RouteTable {
    /// Of two `matches` that tie, the earlier wins.
    pub(crate) fn new<'m>(matches: impl Iterator<Item = &'m (Match, Arc<Rule>)>) -> Self {
        let mut matches = Vec::from_iter(matches.cloned());
        matches.sort_by_key(|(it, _)| it.precedence());
        let mut table = Self::default();
        for entry in matches {
            let entries = match &entry.0.path {
                PathMatch::Exact(path) => table.exact.entry(path.as_bytes().into()).or_default(),
                PathMatch::Prefix(prefix) => {
                    table.longest_prefix = table.longest_prefix.max(prefix.len());
                    table.prefixes.entry(prefix.as_bytes().into()).or_default()
                }
                PathMatch::Regex(_) => &mut table.expressions,
            };
            entries.push(entry);
        }
        table
    }

    /// The exact path wins, then the longest prefix, and then an expression.
    pub fn find(&self, request: &Head) -> Option<Found<'_>> {
        let path = request.path();
        let ends_segment = |&at: &usize| at == 0 || path.get(at).is_none_or(|&byte| byte == b'/');
        let lengths = (0..=path.len().min(self.longest_prefix)).rev();
        let prefixes = lengths.filter(ends_segment);
        let prefixes = prefixes.filter_map(|at| Some((self.prefixes.get(&path[..at])?, at)));
        let exact = self.exact.get(path).map(|entries| (entries, 0));
        let mut candidates = (exact.into_iter().chain(prefixes)).chain([(&self.expressions, 0)]);
        candidates.find_map(|(entries, prefix)| {
            let (_, rule) = entries.iter().find(|(it, _)| it.accepts(request))?;
            Some(Found { rule, prefix })
        })
    }
}
