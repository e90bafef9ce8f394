//! The plain evaluator, which tries every value of every rule in turn.
//!
//! It explains verdicts, and is what the index is tested and measured against.

use super::facts::Facts;
use crate::resource::rule::{
    ANY_SEGMENTS, Attribute, Clause, Condition, Layer, ONE_SEGMENT, Pattern, Rule, Value,
    is_segment_byte,
};

/// Whether `rule` matches once its conditions above `layer` are removed.
pub(crate) fn rule_matches(rule: &Rule, layer: Layer, facts: &Facts<'_>) -> bool {
    rule.clauses
        .iter()
        .all(|clause| clause_holds(clause, layer, facts))
}

/// Whether `rule` matches if each condition that `is_unknown` comes out as `assumed`.
pub(crate) fn rule_matches_assuming(
    rule: &Rule,
    is_unknown: impl Fn(&Attribute) -> bool,
    assumed: bool,
    facts: &Facts<'_>,
) -> bool {
    let passes = |condition: &Condition| match is_unknown(&condition.attribute) {
        true => assumed,
        false => condition_holds(condition, facts),
    };
    rule.clauses.iter().all(|clause| {
        let mut entries = clause.entries.iter();
        entries.any(|entry| entry.conditions.iter().all(passes))
    })
}

pub(crate) fn clause_holds(clause: &Clause, layer: Layer, facts: &Facts<'_>) -> bool {
    let passes = |condition: &Condition| {
        condition.attribute.layer() > layer || condition_holds(condition, facts)
    };
    clause
        .entries
        .iter()
        .any(|entry| entry.conditions.iter().all(passes))
}

pub(crate) fn condition_holds(condition: &Condition, facts: &Facts<'_>) -> bool {
    let values = &condition.values;
    let has_text = |text: &[u8]| values.iter().any(|value| text_matches(value, text));
    let has_pair = |first: &str, second: &str| {
        values
            .iter()
            .any(|value| pair_matches(value, first, second))
    };
    let mut is_hit = false;
    match &condition.attribute {
        Attribute::Text(attribute) => {
            is_hit = facts.text(*attribute).is_some_and(|text| has_text(&text))
        }
        Attribute::Namespace => {
            is_hit = facts.principal().is_some_and(|id| has_text(id.as_bytes()))
        }
        Attribute::Address(attribute) => {
            let address = facts.address(*attribute);
            is_hit = values
                .iter()
                .any(|value| matches!(value, Value::Network(net) if net.contains(&address)));
        }
        Attribute::Port => is_hit = values.contains(&Value::Port(facts.port())),
        Attribute::ServiceAccount => {
            facts.service_accounts(|namespace, name| is_hit |= has_pair(namespace, name))
        }
        Attribute::RequestPrincipal => {
            let principal = facts.claims.and_then(|claims| claims.principal());
            is_hit = principal.is_some_and(|(issuer, subject)| has_pair(issuer, subject));
        }
        Attribute::Header(name) => {
            is_hit = facts.header(name.as_str()).any(has_text);
        }
        Attribute::Claim(path) => {
            if let Some(claims) = facts.claims {
                claims.strings_at(path, |text| is_hit |= has_text(text.as_bytes()));
            }
        }
    }
    is_hit != condition.negated
}

fn text_matches(value: &Value, text: &[u8]) -> bool {
    match value {
        Value::Pattern(pattern) => pattern_matches(pattern, text),
        Value::Template(template) => template_matches(template, text),
        Value::Glob(glob) => namespace_matches(glob, text),
        Value::Pair(_) | Value::Network(_) | Value::Port(_) => false,
    }
}

fn pair_matches(value: &Value, first: &str, second: &str) -> bool {
    matches!(value, Value::Pair(pair)
        if pattern_matches(&pair.0, first.as_bytes()) && pattern_matches(&pair.1, second.as_bytes()))
}

pub(crate) fn pattern_matches(pattern: &Pattern, text: &[u8]) -> bool {
    match pattern {
        Pattern::Exact(exact) => text == exact.as_bytes(),
        Pattern::Prefix(prefix) => text.starts_with(prefix.as_bytes()),
        Pattern::Suffix(suffix) => text.ends_with(suffix.as_bytes()),
        Pattern::NonEmpty => !text.is_empty(),
    }
}

fn template_matches(template: &str, path: &[u8]) -> bool {
    let (head, tail) = match template.split_once(ANY_SEGMENTS) {
        Some((head, tail)) => (head, Some(tail)),
        None => (template, None),
    };
    let mut rest = path;
    for (i, literal) in head.split(ONE_SEGMENT).enumerate() {
        if i > 0 {
            match rest
                .iter()
                .take_while(|&&byte| is_segment_byte(byte))
                .count()
            {
                0 => return false,
                length => rest = &rest[length..],
            }
        }
        match rest.strip_prefix(literal.as_bytes()) {
            Some(after) => rest = after,
            None => return false,
        }
    }
    let Some(tail) = tail else {
        return rest.is_empty();
    };
    let middle = rest.strip_suffix(tail.as_bytes());
    middle.is_some_and(|middle| {
        middle
            .iter()
            .all(|&byte| byte == b'/' || is_segment_byte(byte))
    })
}

/// Whether `identity` contains `/ns/GLOB/`, where each star stands for any text.
pub(crate) fn namespace_matches(glob: &str, identity: &[u8]) -> bool {
    let mut pieces = glob.split('*').map(str::as_bytes).peekable();
    let mut before: &[u8] = b"/ns/";
    let mut rest = identity;
    // The earliest place for each piece leaves the most room for the others.
    while let Some(piece) = pieces.next() {
        let after: &[u8] = if pieces.peek().is_none() { b"/" } else { b"" };
        let strip = |start| {
            rest[start..]
                .strip_prefix(before)?
                .strip_prefix(piece)?
                .strip_prefix(after)
        };
        match (0..=rest.len()).find_map(strip) {
            Some(remainder) => rest = remainder,
            None => return false,
        }
        before = b"";
    }
    true
}
