//! Policies from which istiod has taken the HTTP fields.
//!
//! It leaves an ALLOW rule out, which does not show. A DENY rule stays, and shows where nothing is
//! left of one of its matches: an empty match never holds, so the rule denies less than it should.

use culvert_policy::ztunnel::{Action, Match, Policy};

/// Whether `policy` can be seen to deny less than its author wrote.
pub(crate) fn shows(policy: &Policy) -> bool {
    policy.action == Action::Deny
        && !policy.dry_run
        && policy.rules.iter().flatten().any(|it| is_stripped(it))
}

/// Has each rule deny whatever it could have denied with its HTTP fields.
pub(crate) fn assume_match(policy: &mut Policy) {
    for clauses in &mut policy.rules {
        clauses.retain(|clause| !is_stripped(clause));
    }
}

fn is_stripped(clause: &[Match]) -> bool {
    clause.contains(&Match::default())
}
