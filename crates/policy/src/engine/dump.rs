//! What an engine enforces, as JSON for people. It holds no key, and no value that a header must have.

use std::collections::BTreeSet;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::compile::Compiled;
use crate::ext_authz::{Authorizer, Protocol, Provider};
use crate::index::ports::PortSet;
use crate::jwt::{JwtRule, KeySet, Keys, TokenLocation};
use crate::resource::rule::{Condition, Policy, Rule};

const REDACTED: &str = "[redacted]";

/// Serializes one rule at a time, since there may be many thousands.
pub(super) struct Dump<'e> {
    pub(super) compiled: &'e Compiled,
    pub(super) keys: Vec<Option<&'e KeySet>>,
}

impl Serialize for Dump<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let compiled = self.compiled;
        let mut map = serializer.serialize_map(None)?;
        if let Some(name) = &compiled.missing_policy {
            map.serialize_entry("missingPolicy", name)?;
        }
        map.serialize_entry("trustDomain", &*compiled.trust_domain)?;
        map.serialize_entry("trustDomainAliases", &*compiled.trust_domain_aliases)?;
        map.serialize_entry("pathNormalization", &name(compiled.path_normalization))?;
        map.serialize_entry("strictness", &name(compiled.strictness))?;
        map.serialize_entry("upgrades", &*compiled.upgrades)?;
        map.serialize_entry("inspectedPorts", &ports(&compiled.inspected_ports))?;
        let modes = compiled.peers.all().map(
            |(port, mode, source)| json!({"port": port, "mode": name(mode), "source": source}),
        );
        map.serialize_entry("peerAuthentication", &Vec::from_iter(modes))?;
        let rules = compiled.authenticator.rules().iter().zip(&self.keys);
        let rules = rules.map(|(rule, keys)| jwt_rule(rule, *keys));
        map.serialize_entry("jwtRules", &Vec::from_iter(rules))?;
        match &compiled.authorizer {
            Some(Authorizer::Ready(it)) => map.serialize_entry("provider", &provider(it))?,
            Some(Authorizer::Unusable(why)) => map.serialize_entry("providerError", why)?,
            Some(Authorizer::Unknown) | None => {}
        }
        let policies = compiled.tables.policies().iter().map(|it| PolicyDump(it));
        map.serialize_entry("authorizationPolicies", &Vec::from_iter(policies))?;
        map.end()
    }
}

struct PolicyDump<'e>(&'e Policy);

impl Serialize for PolicyDump<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(policy) = self;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("namespace", &policy.namespace)?;
        map.serialize_entry("name", &policy.name)?;
        map.serialize_entry("source", policy.file.as_deref().unwrap_or("xds"))?;
        map.serialize_entry("action", &name(policy.action))?;
        if let Some(provider) = &policy.provider {
            map.serialize_entry("provider", provider)?;
        }
        map.serialize_entry("dryRun", &policy.dry_run)?;
        map.serialize_entry("rules", &Rules(&policy.rules))?;
        map.end()
    }
}

struct Rules<'e>(&'e [Rule]);

impl Serialize for Rules<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(rule))
    }
}

fn rule(rule: &Rule) -> Value {
    let clauses = rule.clauses.iter().map(|clause| {
        let entries = clause.entries.iter();
        let entries = entries.map(|entry| Value::from_iter(entry.conditions.iter().map(condition)));
        json!({"anyOf": Value::from_iter(entries)})
    });
    json!({"line": (rule.line > 0).then_some(rule.line), "allOf": Value::from_iter(clauses)})
}

fn condition(condition: &Condition) -> Value {
    let values = condition
        .values
        .iter()
        .map(|value| match condition.attribute.may_be_secret() {
            true => REDACTED.to_owned(),
            false => value.to_string(),
        });
    let key = match condition.negated {
        true => "notValues",
        false => "values",
    };
    json!({"attribute": condition.attribute.to_string(), key: Value::from_iter(values)})
}

fn jwt_rule(rule: &JwtRule, keys: Option<&KeySet>) -> Value {
    let source = match &rule.keys {
        Keys::Inline(_) => "inline".to_owned(),
        Keys::Remote(remote) => without_credentials(&remote.source.to_string()),
    };
    let locations = rule.locations.iter().map(|location| match location {
        TokenLocation::Header { name, .. } => format!("header {name}"),
        TokenLocation::Parameter(name) => format!("parameter {name}"),
        TokenLocation::Cookie(name) => format!("cookie {name}"),
    });
    json!({
        "issuer": rule.issuer.as_deref(),
        "audiences": BTreeSet::from_iter(rule.audiences.iter().map(|it| &**it)),
        "tokenLocations": Value::from_iter(locations),
        "forwardOriginalToken": rule.forward_token,
        "keySource": source,
        "keyIds": keys.map(|keys| BTreeSet::from_iter(keys.ids())),
    })
}

/// As in `extensionProviders`. The values of the headers that are added to a check may be keys.
fn provider(provider: &Provider) -> Value {
    let mut fields = json!({
        "service": match &provider.namespace {
            Some(namespace) => format!("{namespace}/{}", provider.host),
            None => provider.host.clone(),
        },
        "port": provider.port,
        "timeout": format!("{}s", provider.timeout.as_secs_f64()),
        "failOpen": provider.fail_open,
        "statusOnError": provider.status_on_error.as_str(),
    });
    if provider.wants_body {
        fields["includeRequestBodyInCheck"] = json!({});
    }
    let Protocol::Http(http) = &provider.protocol else {
        return json!({"name": provider.name, "envoyExtAuthzGrpc": fields});
    };
    let added = http.additional_headers.iter();
    fields["pathPrefix"] = json!(http.path_prefix);
    fields["includeRequestHeadersInCheck"] = json!(http.request_headers);
    fields["includeAdditionalHeadersInCheck"] =
        Value::from_iter(added.map(|(name, _)| (name.as_str(), REDACTED)));
    fields["headersToUpstreamOnAllow"] = json!(http.to_upstream_on_allow);
    fields["headersToDownstreamOnAllow"] = json!(http.to_downstream_on_allow);
    fields["headersToDownstreamOnDeny"] = json!(http.to_downstream_on_deny);
    json!({"name": provider.name, "envoyExtAuthzHttp": fields})
}

/// A URL without its user, password and query.
fn without_credentials(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    format!("{scheme}://{host}{path}")
}

fn ports(set: &PortSet) -> Value {
    match set.listed() {
        (listed, false) => json!({"only": listed}),
        (listed, true) => json!({"allBut": listed}),
    }
}

/// A variant as Istio spells it, like `MERGE_SLASHES`.
fn name(variant: impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}
