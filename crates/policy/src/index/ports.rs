//! Which destination ports a rule can match on.

use std::collections::BTreeSet;

use foldhash::HashSet;

use crate::resource::rule::{Attribute, Clause, Condition, Rule, Value};

/// Either the listed ports, or all but those. The default is no port.
#[derive(Debug, Default)]
pub(crate) struct PortSet {
    listed: HashSet<u16>,
    is_inverted: bool,
}

impl PortSet {
    fn all() -> Self {
        Self::default().invert()
    }

    pub(crate) fn all_but(ports: impl IntoIterator<Item = u16>) -> Self {
        Self {
            listed: ports.into_iter().collect(),
            is_inverted: true,
        }
    }

    /// The ports on which at least one of `rules` could match.
    pub(crate) fn reached_by<'r>(rules: impl Iterator<Item = &'r Rule>) -> Self {
        let of_rule = |rule: &Rule| {
            rule.clauses
                .iter()
                .map(Self::of_clause)
                .fold(Self::all(), Self::intersect)
        };
        rules.map(of_rule).fold(Self::default(), Self::unite)
    }

    pub(crate) fn contains(&self, port: u16) -> bool {
        self.listed.contains(&port) != self.is_inverted
    }

    /// The listed ports, and whether the set is all but those.
    pub(crate) fn listed(&self) -> (BTreeSet<u16>, bool) {
        (self.listed.iter().copied().collect(), self.is_inverted)
    }

    fn of_clause(clause: &Clause) -> Self {
        let entries = clause.entries.iter().map(|entry| {
            let on_ports = entry
                .conditions
                .iter()
                .filter(|condition| condition.attribute == Attribute::Port);
            on_ports
                .map(Self::of_condition)
                .fold(Self::all(), Self::intersect)
        });
        entries.fold(Self::default(), Self::unite)
    }

    fn of_condition(condition: &Condition) -> Self {
        let ports = condition.values.iter().filter_map(|value| match value {
            Value::Port(port) => Some(*port),
            _ => None,
        });
        Self {
            listed: ports.collect(),
            is_inverted: condition.negated,
        }
    }

    fn invert(self) -> Self {
        Self {
            is_inverted: !self.is_inverted,
            ..self
        }
    }

    fn intersect(self, other: Self) -> Self {
        self.invert().unite(other.invert()).invert()
    }

    pub(crate) fn unite(mut self, mut other: Self) -> Self {
        match (self.is_inverted, other.is_inverted) {
            (false, false) => self.listed.extend(other.listed),
            (true, false) => other
                .listed
                .iter()
                .for_each(|port| _ = self.listed.remove(port)),
            (false, true) => return other.unite(self),
            (true, true) => {
                other.listed.retain(|port| self.listed.contains(port));
                return other;
            }
        }
        self
    }
}
