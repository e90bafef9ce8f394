//! Warnings about policies that are valid, but do not do what they appear to.

use std::collections::{HashMap, HashSet};

use culvert_yaml::{Diagnostic, Diagnostics, Node, Reader, Severity, Value as Yaml, quoted};

use super::rule::{
    Action, Address, Attribute, Clause, Condition, Layer, Pattern, Policy, Rule, Text, Value,
};
use super::value::Problem;
use super::{Mode, Options, PeerModes, Resources};
use crate::normalize::normalize_path;
use crate::{Strictness, Workload};

pub(super) fn in_value(
    attribute: &Attribute,
    text: &str,
    value: &Value,
    options: &Options,
) -> Option<Problem> {
    let lint = |complaint: &str, help: &str| Some(Problem::new(text, complaint, help));
    let pattern = match value {
        Value::Pattern(pattern) => pattern,
        Value::Glob(glob)
            if glob
                .strip_prefix('*')
                .is_some_and(|end| matches!(end, "a" | "sa")) =>
        {
            return lint(
                "matches every identity, through its `/sa/`",
                "use a longer suffix",
            );
        }
        Value::Glob(glob)
            if glob.contains(|c: char| c.is_ascii_uppercase() || c == ',' || c.is_whitespace()) =>
        {
            return lint(
                "never matches",
                "write each namespace as a value of its own, in lower case",
            );
        }
        Value::Pair(pair) if *attribute == Attribute::RequestPrincipal => {
            return in_request_principal(text, pair);
        }
        _ => return None,
    };
    if matches!(attribute, Attribute::Claim(_)) && matches!(text, "true" | "false") {
        return lint(
            "matches only a string, never a boolean claim",
            "copy a boolean with `outputClaimToHeaders`, and test that header",
        );
    }
    let literal = pattern.literal();
    let Attribute::Text(attribute) = attribute else {
        return None;
    };
    match attribute {
        Text::Method | Text::Principal | Text::Host | Text::Sni
            if literal.contains(|c: char| c == ',' || c.is_whitespace()) =>
        {
            lint(
                "never matches",
                "write each as a value of its own, without commas or spaces",
            )
        }
        Text::Path if literal.contains('*') => lint(
            "has a star inside it, which matches only a literal star",
            "use `{*}` for one segment or `{**}` for several",
        ),
        _ if literal.contains('*') => lint(
            "has a star that matches only a literal star",
            "a value has one wildcard: its first character, or else its last",
        ),
        Text::Path => in_path(text, pattern, options),
        Text::Principal if literal.starts_with("spiffe://") => {
            lint("never matches", "leave out `spiffe://`")
        }
        Text::Principal => in_principal(text, pattern, options),
        Text::Sni if literal.contains(|c: char| c.is_ascii_uppercase()) => {
            lint("never matches", "write it in lower case")
        }
        Text::Method if literal.contains(|c: char| c.is_ascii_lowercase()) => {
            lint("never matches", "write it in upper case")
        }
        _ => None,
    }
}

fn in_path(text: &str, pattern: &Pattern, options: &Options) -> Option<Problem> {
    let lint = |help: &str| Some(Problem::new(text, "never matches", help));
    // A sample of text stands in for the star.
    let unclean = |before: &str, literal: &str, after: &str| {
        let sample = [before, literal, after].concat();
        let clean = normalize_path(&sample, options.path_normalization).ok()?;
        let clean = clean.strip_prefix(before)?.strip_suffix(after)?;
        (clean != literal).then_some(())?;
        let fixed = quoted(&text.replacen(literal, clean, 1));
        lint(&format!("requests are cleaned first, so write {fixed}"))
    };
    match pattern {
        _ if text.contains('?') => {
            lint("paths are compared without their query; test `request.headers[:path]`")
        }
        Pattern::Exact(path) | Pattern::Prefix(path) if !path.starts_with('/') => {
            lint("start it with `/`")
        }
        Pattern::Exact(path) => unclean("", path, ""),
        Pattern::Prefix(path) => unclean("", path, "x"),
        Pattern::Suffix(path) => unclean("/x", path, ""),
        Pattern::NonEmpty => None,
    }
}

fn in_principal(text: &str, pattern: &Pattern, options: &Options) -> Option<Problem> {
    let Pattern::Exact(identity) = pattern else {
        return None;
    };
    let own = &options.trust_domain;
    let help = match identity.split('/').collect::<Vec<_>>()[..] {
        [domain, "ns", _, "sa", _] if options.is_own_trust_domain(domain) => return None,
        [_, "ns", _, "sa", _] => {
            format!("callers from outside the mesh's trust domain, `{own}`, are refused first")
        }
        _ => format!("write it like `{own}/ns/NAMESPACE/sa/ACCOUNT`"),
    };
    Some(Problem::new(text, "never matches", help))
}

fn in_request_principal(text: &str, (issuer, subject): &(Pattern, Pattern)) -> Option<Problem> {
    let help = "write ISSUER/SUBJECT or ISSUER/*; the value is split at its last slash";
    let is_cut_in_scheme = issuer.literal().ends_with(":/");
    let has_literal_star = issuer.literal().contains('*') || subject.literal().contains('*');
    (is_cut_in_scheme || has_literal_star || *subject == Pattern::Exact("".into()))
        .then(|| Problem::new(text, "matches no ordinary token", help))
}

/// A template whose variable is unset leaves a field like this, which reads as "nobody".
pub(super) fn check_blank(reader: &mut Reader<'_>, parent: &Node<'_>, field: &str) {
    if let Some((key, value)) = parent.entry(field)
        && (value.is_null() || matches!(&value.value, Yaml::List(items) if items.is_empty()))
    {
        let message = format!("an empty `{field}` puts no limit on the rule");
        reader.warn(key, message, "add a value, or remove it");
    }
}

/// Clients put the port in `Host` unless it is the scheme's default, and it is not removed.
pub(super) fn check_hosts(reader: &mut Reader<'_>, hosts: &[(&str, &Node<'_>)]) {
    fn name_with_port(host: &str) -> Option<&str> {
        host.rsplit_once(':')
            .filter(|_| !host.ends_with(']'))
            .map(|(name, _)| name)
    }
    let with_port: HashSet<_> = hosts
        .iter()
        .filter_map(|(host, _)| name_with_port(host))
        .collect();
    for (host, node) in hosts {
        if host.ends_with('*') || name_with_port(host).is_some() || with_port.contains(host) {
            continue;
        }
        let port = if host.starts_with('*') { "8080" } else { "*" };
        let example = quoted(&format!("{host}:8080"));
        let message = format!(
            "{} misses a Host header with a port, such as {example}",
            quoted(host)
        );
        reader.warn(
            node,
            message,
            format!("also list {}", quoted(&format!("{host}:{port}"))),
        );
    }
}

pub(super) fn check_rules(
    reader: &mut Reader<'_>,
    nodes: &[Node<'_>],
    rules: &[Rule],
    action: Action,
    options: &Options,
) {
    for (node, rule) in nodes.iter().zip(rules) {
        if action != Action::Audit
            && trusts_forwarded_for(rule)
            && let Some(who) = believed(options)
        {
            let message = format!(
                "the remote address is the last in `x-forwarded-for`, which {who} can write"
            );
            reader.warn(
                node,
                message,
                "use `ipBlocks`, or also name the gateway by its identity or address",
            );
        }
        if matches!(action, Action::Deny | Action::Custom) && closes_tcp(rule) {
            let is_limited = rule
                .clauses
                .iter()
                .any(|clause| always_has(clause, |c| c.attribute.layer() < Layer::Http));
            let whom = if is_limited {
                " to the callers that its other fields match"
            } else {
                ""
            };
            let kind = if action == Action::Deny {
                "DENY"
            } else {
                "CUSTOM"
            };
            let message = format!(
                "on TCP this {kind} rule loses its HTTP fields, and so closes every TCP port{whom}"
            );
            reader.warn(
                node,
                message,
                "add `ports` with the HTTP ports that it is meant for",
            );
        }
    }
    let shape = |node: &Node<'_>| ["from", "to", "when"].map(|part| node.get(part).is_some());
    for (before, node) in nodes.iter().zip(nodes.iter().skip(1)) {
        let part = match (shape(before), shape(node)) {
            ([true, false, false], [false, true, _]) => "to",
            ([false, true, false], [true, false, _]) => "from",
            ([true, _, false] | [_, true, false], [false, false, true]) => "when",
            _ => continue,
        };
        let message = format!(
            "the dash before `{part}` starts a new rule, and either rule matches without the other"
        );
        reader.warn(
            node,
            message,
            format!("if `{part}` belongs to the rule above, remove the dash"),
        );
    }
}

/// Whether a rule with HTTP fields names no port, and so reaches ports that do not speak HTTP.
fn closes_tcp(rule: &Rule) -> bool {
    let is_port = |condition: &Condition| condition.attribute == Attribute::Port;
    rule.layer() == Layer::Http
        && !rule
            .clauses
            .iter()
            .any(|clause| always_has(clause, is_port))
}

/// The callers whose `x-forwarded-for` is believed although nobody has listed them.
fn believed(options: &Options) -> Option<&'static str> {
    match (options.strictness, &options.trusted_proxies.principals) {
        (Strictness::Istio, _) => Some("any caller"),
        (Strictness::Strict, None) => Some("any caller in the mesh"),
        (Strictness::Strict, Some(_)) => None,
    }
}

/// Whether a rule tests the remote address without saying who may report it.
fn trusts_forwarded_for(rule: &Rule) -> bool {
    let has = |test: fn(&Attribute) -> bool| {
        rule.conditions()
            .any(|condition| test(&condition.attribute))
    };
    has(|attribute| attribute.layer() == Layer::Forwarded)
        && !has(|attribute| {
            attribute.is_peer_identity() || *attribute == Attribute::Address(Address::Source)
        })
}

fn always_has(clause: &Clause, test: impl Fn(&Condition) -> bool) -> bool {
    clause
        .entries
        .iter()
        .all(|entry| entry.conditions.iter().any(&test))
}

/// A warning for a DENY policy that needs the caller's identity. Whether callers can do without one
/// is known only when every PeerAuthentication has been read.
pub(super) fn for_plaintext(
    reader: &Reader<'_>,
    spec: &Node<'_>,
    policy: &Policy,
) -> Option<Diagnostic> {
    let needs_identity =
        |condition: &Condition| !condition.negated && condition.attribute.is_peer_identity();
    let is_escaped = |rule: &Rule| {
        rule.clauses
            .iter()
            .any(|clause| always_has(clause, needs_identity))
    };
    let (Action::Deny, Yaml::List(nodes)) = (policy.action, &spec.get("rules")?.value) else {
        return None;
    };
    let (node, _) = (nodes.iter().zip(&policy.rules)).find(|(_, rule)| is_escaped(rule))?;
    let message = "a plaintext caller has no identity, and so escapes this DENY rule";
    let help = "require mTLS with a STRICT PeerAuthentication";
    Some(reader.describe(Severity::Warning, node.position, message, help))
}

/// Reports those of the `suspects` that hold. Each has its policy's place among `resources`.
pub(super) fn report_plaintext(
    suspects: Vec<(usize, &Diagnostic)>,
    resources: &Resources,
    diagnostics: &mut Diagnostics,
) {
    let mut verdicts = HashMap::new();
    for (index, warning) in suspects {
        let metadata = &resources.authorization[index].metadata;
        let Some(labels) = &metadata.selector else {
            continue;
        };
        let is_safe = verdicts
            .entry((&metadata.namespace, labels))
            .or_insert_with(|| {
                let workload = Workload {
                    namespace: metadata.namespace.clone(),
                    labels: labels.iter().cloned().collect(),
                    ..Workload::default()
                };
                is_always_strict(resources, &workload)
            });
        if !*is_safe {
            diagnostics.push(warning.clone());
        }
    }
}

/// Whether STRICT holds for `workload`, and for any other that a policy for it also selects.
fn is_always_strict(resources: &Resources, workload: &Workload) -> bool {
    let is_mesh_wide = workload.namespace == resources.options.root_namespace;
    let may_relax = resources.peer.iter().any(|resource| {
        let (metadata, spec) = (&resource.metadata, &resource.spec);
        let conflicts =
            |(key, value): &(String, String)| workload.labels.get(key).is_some_and(|v| v != value);
        metadata.namespace != resources.options.root_namespace
            && (is_mesh_wide || (metadata.namespace == workload.namespace && metadata.has_labels()))
            && !metadata.selector.iter().flatten().any(conflicts)
            && spec
                .mode
                .iter()
                .chain(spec.ports.values())
                .any(|mode| *mode != Mode::Strict)
    });
    !may_relax && PeerModes::resolve(resources, workload).is_strict()
}
