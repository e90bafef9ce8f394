//! One workload's authorization rules, grouped by what a match does.

use std::sync::Arc;

use super::facts::Facts;
use super::linear;
use super::{Atom, Builder, Forest, NodeId, RuleId, Vocabulary};
use crate::RuleRef;
use crate::resource::rule::{Action, Address, Attribute, Layer, Policy, Rule, Text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Group {
    Custom,
    Deny,
    Allow,
    Audit,
    DryRunDeny,
    DryRunAllow,
}

/// The question that the rules are asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    Request,
    Tcp,
    /// What could the most welcome request on this connection get?
    BestCase,
}

impl Group {
    const ALL: [Self; 6] = [
        Self::Custom,
        Self::Deny,
        Self::Allow,
        Self::Audit,
        Self::DryRunDeny,
        Self::DryRunAllow,
    ];

    /// The groups whose rules decide what happens to traffic.
    pub(crate) const ENFORCED: [Self; 3] = [Self::Custom, Self::Deny, Self::Allow];
    /// The groups whose rules are only reported.
    pub(crate) const REPORTED: [Self; 3] = [Self::Audit, Self::DryRunDeny, Self::DryRunAllow];

    fn of(policy: &Policy) -> Option<Self> {
        match (policy.action, policy.dry_run) {
            (Action::Custom, false) => Some(Self::Custom),
            (Action::Deny, false) => Some(Self::Deny),
            (Action::Allow, false) => Some(Self::Allow),
            (Action::Audit, false) => Some(Self::Audit),
            (Action::Deny, true) => Some(Self::DryRunDeny),
            (Action::Allow, true) => Some(Self::DryRunAllow),
            (Action::Audit | Action::Custom, true) => None,
        }
    }

    /// The highest layer kept of a rule that reaches up to `layer`, or `None` to drop the rule.
    fn kept(self, layer: Layer, view: View) -> Option<Layer> {
        match (view, self) {
            (View::Request, _) => Some(Layer::Http),
            (View::Tcp, Self::Allow | Self::DryRunAllow) if layer == Layer::Http => None,
            (View::Tcp, _) => Some(Layer::Forwarded),
            (View::BestCase, Self::Allow) => Some(Layer::Connection),
            (View::BestCase, _) => Some(layer).filter(|layer| *layer == Layer::Connection),
        }
    }
}

pub(crate) struct Tables {
    policies: Vec<Arc<Policy>>,
    index: Arc<Index>,
}

/// All that is built from the policies. It holds nothing of their names, files or lines.
struct Index {
    groups: [Rules; 6],
    vocabulary: Vocabulary,
    forest: Forest,
}

/// The rules of one [`Group`]. A [`RuleId`] is a position in `slots`.
#[derive(Default)]
struct Rules {
    has_policy: bool,
    slots: Vec<Slot>,
    /// The rules that read only the connection, which mean the same in every view.
    common: Option<NodeId>,
    by_view: [Option<NodeId>; 3],
}

struct Slot {
    policy: u32,
    index: u32,
    layer: Layer,
    /// Whether the rule tests the remote address or the server name.
    tests_remote_or_sni: bool,
}

impl Index {
    fn new(policies: &[Arc<Policy>]) -> Self {
        let mut builder = Builder::default();
        let groups = Group::ALL.map(|group| {
            let mut rules = Rules::default();
            for (policy, number) in policies
                .iter()
                .zip(0..)
                .filter(|(policy, _)| Group::of(policy) == Some(group))
            {
                rules.has_policy = true;
                let slot = |(rule, index)| Slot {
                    policy: number,
                    index,
                    layer: Rule::layer(rule),
                    tests_remote_or_sni: Rule::tests(rule, &Attribute::Address(Address::Remote))
                        || Rule::tests(rule, &Attribute::Text(Text::Sni)),
                };
                rules.slots.extend(policy.rules.iter().zip(0..).map(slot));
            }
            let mut tree = |kept: &dyn Fn(Layer) -> Option<Layer>| {
                builder.tree(rules.slots.iter().zip(0..).filter_map(|(slot, id)| {
                    Some((
                        id,
                        &policies[slot.policy as usize].rules[slot.index as usize],
                        kept(slot.layer)?,
                    ))
                }))
            };
            let common = tree(&|layer| Some(layer).filter(|layer| *layer == Layer::Connection));
            let by_view = [View::Request, View::Tcp, View::BestCase].map(|view| {
                tree(&|layer| {
                    group
                        .kept(layer, view)
                        .filter(|_| layer != Layer::Connection)
                })
            });
            Rules {
                common,
                by_view,
                ..rules
            }
        });
        let (vocabulary, forest) = builder.finish();
        Self {
            groups,
            vocabulary,
            forest,
        }
    }
}

impl Tables {
    /// Shares the index of one of the `earlier` tables, if that was built from the same rules.
    pub(crate) fn new<'a>(
        policies: Vec<Arc<Policy>>,
        mut earlier: impl Iterator<Item = &'a Self>,
    ) -> Self {
        let is_same = |(a, b): (&Arc<Policy>, &Arc<Policy>)| Arc::ptr_eq(a, b) || a.decides_as(b);
        let found = earlier.find(|it| {
            it.policies.len() == policies.len() && it.policies.iter().zip(&policies).all(is_same)
        });
        let index = found.map_or_else(|| Index::new(&policies).into(), |it| it.index.clone());
        Self { policies, index }
    }

    pub(crate) fn policies(&self) -> &[Arc<Policy>] {
        &self.policies
    }

    /// Whether the group has a policy, even one without rules.
    pub(crate) fn has(&self, group: Group) -> bool {
        self.index.groups[group as usize].has_policy
    }

    pub(crate) fn rules(&self, group: Group) -> impl Iterator<Item = RuleRef<'_>> {
        self.index.groups[group as usize]
            .slots
            .iter()
            .map(|slot| self.rule(slot))
    }

    /// The rules that test the remote address or the server name, which a connection's bytes can change.
    pub(crate) fn rules_on_remote_or_sni(&self, group: Group) -> impl Iterator<Item = RuleRef<'_>> {
        let slots = self.index.groups[group as usize].slots.iter();
        slots
            .filter(|it| it.tests_remote_or_sni)
            .map(|it| self.rule(it))
    }

    pub(crate) fn all_rules(&self) -> impl Iterator<Item = RuleRef<'_>> {
        Group::ALL.into_iter().flat_map(|group| self.rules(group))
    }

    pub(crate) fn find_atoms(&self, facts: &Facts<'_>, atoms: &mut Vec<Atom>) {
        self.index.vocabulary.find(facts, atoms);
    }

    #[inline]
    pub(crate) fn first_indexed(
        &self,
        group: Group,
        view: View,
        atoms: &[Atom],
    ) -> Option<RuleRef<'_>> {
        let rules = &self.index.groups[group as usize];
        if rules.slots.is_empty() {
            return None;
        }
        let roots = rules.common.into_iter().chain(rules.by_view[view as usize]);
        let id: RuleId = self.index.forest.first_match(roots, atoms)?;
        Some(self.rule(&rules.slots[id as usize]))
    }

    pub(crate) fn first_linear(
        &self,
        group: Group,
        view: View,
        facts: &Facts<'_>,
    ) -> Option<RuleRef<'_>> {
        self.index.groups[group as usize]
            .slots
            .iter()
            .find_map(|slot| {
                let (found, layer) = (self.rule(slot), group.kept(slot.layer, view)?);
                linear::rule_matches(found.rule(), layer, facts).then_some(found)
            })
    }

    fn rule(&self, slot: &Slot) -> RuleRef<'_> {
        RuleRef::new(&self.policies[slot.policy as usize], slot.index)
    }
}
