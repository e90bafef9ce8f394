//! A [`Policy`] as Envoy's RBAC and JWT filters, nested as istiod nests them.

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::plane::{Action, Policy, PolicyContext, Rule, jwt};

const JWT_FILTER: &str = "envoy.filters.http.jwt_authn";
/// The key of the token's claims in that filter's metadata.
const PAYLOAD: &str = "payload";

pub(super) fn network(policy_context: PolicyContext, policy: Policy) -> Value {
    let settings = json!({"stat_prefix": "tcp.", "rules": rules(policy_context, policy)});
    extension("filters.network.rbac", "RBAC", settings)
}

pub(super) fn http(policy_context: PolicyContext, policy: Policy) -> Result<Vec<Value>> {
    let mut filters = Vec::new();
    if policy.issuers() > 0 {
        let settings = authentication(policy.issuers(), &policy_context.issuer.jwks()?);
        filters.push(extension(
            "filters.http.jwt_authn",
            "JwtAuthentication",
            settings,
        ));
    }
    let settings = json!({"rules": rules(policy_context, policy)});
    filters.push(extension("filters.http.rbac", "RBAC", settings));
    Ok(filters)
}

fn rules(policy_context: PolicyContext, policy: Policy) -> Value {
    let mut policies = Map::new();
    for (index, rules) in policy.policies(policy_context).iter().enumerate() {
        for (number, values) in rules.iter().enumerate() {
            // Envoy tries them in the order of their names.
            let name = format!("ns[default]-policy[bench-{index:05}]-rule[{number:03}]");
            policies.insert(name, rule(policy.rule, values));
        }
    }
    let action = match policy.action {
        Action::Allow => "ALLOW",
        Action::Deny => "DENY",
    };
    json!({"action": action, "policies": policies})
}

fn rule(kind: Rule, values: &[String]) -> Value {
    let matchers = Value::from_iter(values.iter().map(|value| matcher(kind, value)));
    let (permission, principal) = match kind {
        Rule::Path => (
            json!({"or_rules": {"rules": matchers}}),
            json!({"any": true}),
        ),
        _ => (json!({"any": true}), json!({"or_ids": {"ids": matchers}})),
    };
    json!({
        "permissions": [{"and_rules": {"rules": [permission]}}],
        "principals": [{"and_ids": {"ids": [principal]}}],
    })
}

fn matcher(kind: Rule, value: &str) -> Value {
    let claim = |name: &str, value: &str| {
        json!({"metadata": {
            "filter": JWT_FILTER,
            "path": [{"key": PAYLOAD}, {"key": name}],
            "value": {"string_match": {"exact": value}},
        }})
    };
    match kind {
        Rule::Principal => {
            json!({"authenticated": {"principal_name": {"exact": format!("spiffe://{value}")}}})
        }
        Rule::Path => json!({"url_path": {"path": {"exact": value}}}),
        Rule::SourceIp => json!({"direct_remote_ip": {"address_prefix": value, "prefix_len": 32}}),
        Rule::RequestPrincipal | Rule::JwtIssuer => {
            let (issuer, subject) = value.rsplit_once('/').unwrap_or_default();
            json!({"and_ids": {"ids": [claim("iss", issuer), claim("sub", subject)]}})
        }
    }
}

/// A token must be valid for one of the issuers, or be missing. Istio configures no token cache.
fn authentication(issuers: u16, jwks: &str) -> Value {
    let any = |list: Vec<Value>| json!({"requires_any": {"requirements": list}});
    let (mut providers, mut valid, mut valid_or_missing) = (Map::new(), Vec::new(), Vec::new());
    for index in 1..=issuers {
        let name = format!("origins-{index}");
        let provider = json!({"provider_name": name});
        valid_or_missing.push(any(vec![provider.clone(), json!({"allow_missing": {}})]));
        valid.push(provider);
        let settings = json!({
            "issuer": jwt::name(index),
            "local_jwks": {"inline_string": jwks},
            "payload_in_metadata": PAYLOAD,
        });
        providers.insert(name, settings);
    }
    let requires = match &valid_or_missing[..] {
        [only] => only.clone(),
        all => {
            valid.push(json!({"requires_all": {"requirements": all}}));
            any(valid)
        }
    };
    json!({"providers": providers, "rules": [{"match": {"prefix": "/"}, "requires": requires}]})
}

pub(crate) fn extension(name: &str, message: &str, mut settings: Value) -> Value {
    settings["@type"] = format!("type.googleapis.com/envoy.extensions.{name}.v3.{message}").into();
    json!({"name": format!("envoy.{name}"), "typed_config": settings})
}
