//! Says why each ALLOW rule missed.

use culvert_yaml::quoted;

use crate::index::facts::Facts;
use crate::index::linear::{clause_holds, condition_holds};
use crate::index::tables::{Group, Tables};
use crate::resource::rule::{Attribute, Condition, Layer, Rule, Text};
use crate::{Reason, RuleRef, Verdict};

const VALUES_SHOWN: usize = 5;

/// A verdict, and the detail behind it.
#[derive(Debug)]
pub struct Explanation<'e> {
    /// The verdict that the data path gives.
    pub verdict: Verdict<'e>,
    /// Every ALLOW rule, if the reason is [`Reason::NotAllowed`].
    pub misses: Vec<Miss<'e>>,
}

/// An ALLOW rule that did not match.
#[derive(Debug)]
pub struct Miss<'e> {
    /// The rule.
    pub rule: RuleRef<'e>,
    /// The conditions that stood in the way.
    pub unmet: Vec<Unmet>,
}

/// A condition that did not hold.
#[derive(Debug)]
pub struct Unmet {
    /// Its line in the rule's file, or 0 for a policy in ztunnel's form.
    pub line: u32,
    /// What it wanted, and what it got.
    pub message: String,
    /// The same without any value, if what it wanted could be a credential.
    pub redacted: Option<String>,
}

pub(crate) fn explain<'e>(
    verdict: Verdict<'e>,
    tables: &'e Tables,
    facts: &Facts<'_>,
) -> Explanation<'e> {
    let rules = tables
        .rules(Group::Allow)
        .filter(|_| verdict.reason == Reason::NotAllowed);
    let misses = rules
        .map(|rule| Miss {
            rule,
            unmet: unmet(rule.rule(), facts),
        })
        .collect();
    Explanation { verdict, misses }
}

fn unmet(rule: &Rule, facts: &Facts<'_>) -> Vec<Unmet> {
    if facts.request.is_none()
        && let Some(condition) = rule
            .conditions()
            .find(|c| c.attribute.layer() == Layer::Http)
    {
        let message = format!(
            "the rule tests the HTTP {}, so none of it applies to TCP",
            condition.attribute
        );
        return vec![Unmet {
            line: condition.line,
            message,
            redacted: None,
        }];
    }
    let failed = rule
        .clauses
        .iter()
        .filter(|clause| !clause_holds(clause, Layer::Http, facts));
    let conditions = failed
        .flat_map(|clause| &clause.entries)
        .flat_map(|entry| &entry.conditions);
    conditions
        .filter(|condition| !condition_holds(condition, facts))
        .map(|condition| Unmet {
            line: condition.line,
            message: describe(condition, facts),
            redacted: (condition.attribute.may_be_secret())
                .then(|| format!("{} does not meet the rule", condition.attribute)),
        })
        .collect()
}

fn describe(condition: &Condition, facts: &Facts<'_>) -> String {
    let attribute = &condition.attribute;
    let wanted = list(
        condition.values.iter().map(ToString::to_string),
        condition.values.len(),
    );
    let seen = observed(attribute, facts);
    let got = list(seen.iter().cloned(), seen.len());
    match (condition.negated, attribute) {
        _ if seen.is_empty() => format!("there is no {attribute}, and the rule wants {wanted}"),
        (true, Attribute::Namespace | Attribute::ServiceAccount) => {
            format!("the {attribute} of {got} is excluded by {wanted}")
        }
        (false, Attribute::Namespace | Attribute::ServiceAccount) => {
            format!("the {attribute} of {got} does not match {wanted}")
        }
        (true, _) => format!("{attribute} {got} is excluded by {wanted}"),
        (false, _) => format!("{attribute} {got} does not match {wanted}"),
    }
}

fn list(items: impl Iterator<Item = String>, count: usize) -> String {
    let shown: Vec<_> = items.take(VALUES_SHOWN).map(|item| quoted(&item)).collect();
    match count - shown.len() {
        0 => shown.join(", "),
        more => format!("{} or {more} more", shown.join(", ")),
    }
}

fn observed(attribute: &Attribute, facts: &Facts<'_>) -> Vec<String> {
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let text = |attribute| {
        facts
            .text(attribute)
            .iter()
            .map(|text| lossy(text))
            .collect()
    };
    match attribute {
        Attribute::Text(attribute) => text(*attribute),
        Attribute::Namespace | Attribute::ServiceAccount => text(Text::Principal),
        Attribute::Address(attribute) => vec![facts.address(*attribute).to_string()],
        Attribute::Port => vec![facts.port().to_string()],
        Attribute::RequestPrincipal => {
            let principal = facts.claims.and_then(|claims| claims.principal());
            principal
                .iter()
                .map(|(issuer, subject)| format!("{issuer}/{subject}"))
                .collect()
        }
        Attribute::Header(name) => facts.header(name.as_str()).map(lossy).collect(),
        Attribute::Claim(path) => {
            let mut strings = Vec::new();
            if let Some(claims) = facts.claims {
                claims.strings_at(path, |text| strings.push(text.to_owned()));
            }
            strings
        }
    }
}
