//! A pair's policy as Istio security resources.

use anyhow::Result;

use super::{Action, Pair, PolicyContext, Rule, jwt};

pub(crate) fn resources(policy_context: PolicyContext, pair: Pair) -> Result<String> {
    let resource =
        |kind, name: &str, spec: &str| resource(kind, policy_context.namespace, name, spec);
    let policy = pair.policy;
    let mode = if pair.mtls { "STRICT" } else { "PERMISSIVE" };
    let spec = format!("  mtls:\n    mode: {mode}\n");
    let mut documents = vec![resource("PeerAuthentication", "default", &spec)];
    if policy.issuers() > 0 {
        let jwks = policy_context.issuer.jwks()?;
        let rule = |index| format!("    - issuer: {}\n      jwks: '{jwks}'\n", jwt::name(index));
        let rules: String = (1..=policy.issuers()).map(rule).collect();
        let spec = format!("  jwtRules:\n{rules}");
        documents.push(resource("RequestAuthentication", "issuers", &spec));
    }
    let (clause, part, field) = match policy.rule {
        Rule::Principal => ("from", "source", "principals"),
        Rule::Path => ("to", "operation", "paths"),
        Rule::SourceIp => ("from", "source", "ipBlocks"),
        Rule::RequestPrincipal | Rule::JwtIssuer => ("from", "source", "requestPrincipals"),
    };
    let rule = |values: &Vec<String>| {
        let values = values.join(", ");
        format!("    - {clause}: [{{{part}: {{{field}: [{values}]}}}}]\n")
    };
    let action = match policy.action {
        Action::Allow => "ALLOW",
        Action::Deny => "DENY",
    };
    for (index, rules) in policy.policies(policy_context).iter().enumerate() {
        let rules: String = rules.iter().map(rule).collect();
        let spec = format!("  action: {action}\n  rules:\n{rules}");
        let name = format!("bench-{index:05}");
        documents.push(resource("AuthorizationPolicy", &name, &spec));
    }
    Ok(documents.join("---\n"))
}

pub(super) fn resource(kind: &str, namespace: &str, name: &str, spec: &str) -> String {
    format!(
        "apiVersion: security.istio.io/v1
kind: {kind}
metadata:
  name: {name}
  namespace: {namespace}
spec:
{spec}"
    )
}
