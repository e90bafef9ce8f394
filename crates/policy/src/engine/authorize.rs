//! The last two stages, DENY and ALLOW, under each reading of a request.

use super::Engine;
use crate::index::Atom;
use crate::index::facts::Facts;
use crate::index::tables::{Group, View};
use crate::normalize::readings::Readings;
use crate::normalize::{self, PathKind};
use crate::{CustomRefusal, Decision, DryRun, Reason, RuleRef, Strictness, Verdict};

impl Engine {
    #[inline]
    pub(super) fn readings(&self, facts: &Facts<'_>, path: PathKind) -> Readings {
        let (compiled, mut readings) = (&*self.compiled, Readings::default());
        let Some(request) = facts.request else {
            return readings;
        };
        if path == PathKind::Unusual && compiled.strictness == Strictness::Strict {
            readings.add_paths(request);
        }
        if let Some(proxies) = &compiled.trusted_proxies
            && !proxies.contains(facts.connection)
            && request.contains(normalize::X_FORWARDED_FOR)
        {
            readings.add_own_address();
        }
        readings
    }

    /// Narrows the `verdict` on `facts` by each other reading. Also gives the facts that decided.
    pub(super) fn authorize_readings<'e, 'f>(
        &'e self,
        mut verdict: Verdict<'e>,
        facts: Facts<'f>,
        readings: &'f Readings,
        atoms: &mut Vec<Atom>,
    ) -> (Verdict<'e>, Facts<'f>) {
        let mut deciding = facts;
        for (facts, reading) in readings.of(facts) {
            let was_allowed = verdict.is_allowed();
            verdict = verdict.and(self.authorize(&facts, View::Request, atoms), reading);
            if was_allowed && !verdict.is_allowed() {
                deciding = facts;
            }
        }
        (verdict, deciding)
    }

    pub(super) fn authorize(
        &self,
        facts: &Facts<'_>,
        view: View,
        atoms: &mut Vec<Atom>,
    ) -> Verdict<'_> {
        let tables = &self.compiled.tables;
        if self.is_linear {
            return self.decide(view, |group| tables.first_linear(group, view, facts));
        }
        tables.find_atoms(facts, atoms);
        self.decide(view, |group| tables.first_indexed(group, view, atoms))
    }

    fn decide<'e>(
        &'e self,
        view: View,
        first: impl Fn(Group) -> Option<RuleRef<'e>>,
    ) -> Verdict<'e> {
        let tables = &self.compiled.tables;
        // A request has been through this stage already.
        if view == View::Tcp
            && let Some(rule) = first(Group::Custom)
        {
            return Reason::Custom(rule, CustomRefusal::NotHttp).into();
        }
        let reason = if let Some(rule) = first(Group::Deny) {
            Reason::Denied(rule)
        } else if tables.has(Group::Allow) {
            first(Group::Allow).map_or(Reason::NotAllowed, Reason::Allowed)
        } else {
            Reason::Open
        };
        let dry_run = match (first(Group::DryRunDeny), reason) {
            (Some(rule), _) => Some(DryRun {
                decision: Decision::Deny,
                rule: Some(rule),
            }),
            (None, Reason::Denied(_)) => None,
            (None, _) => match first(Group::DryRunAllow) {
                Some(rule) => Some(DryRun {
                    decision: Decision::Allow,
                    rule: Some(rule),
                }),
                None if matches!(reason, Reason::Open) && tables.has(Group::DryRunAllow) => {
                    Some(DryRun {
                        decision: Decision::Deny,
                        rule: None,
                    })
                }
                None => None,
            },
        };
        Verdict {
            reason,
            audit: first(Group::Audit),
            dry_run,
            reading: None,
        }
    }
}
