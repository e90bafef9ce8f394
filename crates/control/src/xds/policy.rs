//! `istio.security.Authorization`, turned into the policy engine's type.
//!
//! One bad value rejects the whole policy. Leaving it out could empty a list, and so widen a rule.

use culvert_istio_api::security::{self as wire, StringKind};
use culvert_policy::ztunnel::{Action, Match, Policy, Scope, ServiceAccount, StringMatch};

use super::field;

pub(super) fn convert(key: &str, message: &wire::Authorization) -> Result<Policy, String> {
    let wire::Authorization {
        name,
        namespace,
        scope: scope_number,
        action,
        rules,
        dry_run,
    } = message;
    if key.split_once('/') != Some((namespace, name)) {
        return Err(format!("it calls itself {namespace}/{name}"));
    }
    let clause = |clause: &wire::Clause| all(&clause.matches, conditions);
    Ok(Policy {
        name: name.clone(),
        namespace: namespace.clone(),
        scope: scope(*scope_number)?,
        action: match field::known("action", *action)? {
            wire::Action::Allow => Action::Allow,
            wire::Action::Deny => Action::Deny,
        },
        dry_run: *dry_run,
        rules: all(rules, |rule| all(&rule.clauses, clause))?,
    })
}

/// The strictest policy that a rejected one could have been, going by what could be read of it.
pub(super) fn stand_in(
    key: &str,
    message: Option<wire::Authorization>,
    root_namespace: &str,
) -> Policy {
    let (namespace, name) = key.split_once('/').unwrap_or((root_namespace, key));
    let widest = if namespace == root_namespace {
        Scope::Global
    } else {
        Scope::Namespace
    };
    let message = message.as_ref();
    let (action, rules) = match message.map(|message| wire::Action::try_from(message.action)) {
        Some(Ok(wire::Action::Allow)) => (Action::Allow, Vec::new()),
        // A rule without clauses matches everything.
        _ => (Action::Deny, vec![Vec::new()]),
    };
    Policy {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: message
            .and_then(|message| scope(message.scope).ok())
            .unwrap_or(widest),
        action,
        dry_run: message.is_some_and(|message| message.dry_run),
        rules,
    }
}

fn scope(number: i32) -> Result<Scope, String> {
    Ok(match field::known("scope", number)? {
        wire::Scope::Global => Scope::Global,
        wire::Scope::Namespace => Scope::Namespace,
        wire::Scope::WorkloadSelector => Scope::WorkloadSelector,
    })
}

fn conditions(message: &wire::Match) -> Result<Match, String> {
    if let Some(extension) = message.extensions.first() {
        return Err(format!("a rule needs the extension {:?}", extension.name));
    }
    let range = |range: &wire::Range| field::range(&range.address, range.length);
    let port = |&number: &u32| field::port(number);
    let account = |account: &wire::ServiceAccountMatch| {
        Ok(ServiceAccount {
            namespace: account.namespace.clone(),
            service_account: account.service_account.clone(),
        })
    };
    Ok(Match {
        namespaces: all(&message.namespaces, text)?,
        not_namespaces: all(&message.not_namespaces, text)?,
        service_accounts: all(&message.service_accounts, account)?,
        not_service_accounts: all(&message.not_service_accounts, account)?,
        principals: all(&message.principals, text)?,
        not_principals: all(&message.not_principals, text)?,
        source_ips: all(&message.source_ips, range)?,
        not_source_ips: all(&message.not_source_ips, range)?,
        destination_ips: all(&message.destination_ips, range)?,
        not_destination_ips: all(&message.not_destination_ips, range)?,
        destination_ports: all(&message.destination_ports, port)?,
        not_destination_ports: all(&message.not_destination_ports, port)?,
    })
}

fn text(message: &wire::StringMatch) -> Result<StringMatch, String> {
    match message.kind.clone() {
        Some(StringKind::Exact(text)) => Ok(StringMatch::Exact(text)),
        Some(StringKind::Prefix(text)) => Ok(StringMatch::Prefix(text)),
        Some(StringKind::Suffix(text)) => Ok(StringMatch::Suffix(text)),
        Some(StringKind::Presence(())) => Ok(StringMatch::Presence()),
        None => Err("a string match is of an unknown kind".to_owned()),
    }
}

fn all<W, T>(items: &[W], convert: impl Fn(&W) -> Result<T, String>) -> Result<Vec<T>, String> {
    items.iter().map(convert).collect()
}
