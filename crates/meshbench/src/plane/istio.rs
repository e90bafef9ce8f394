//! A [`Policy`] as Istio security resources.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::{PATH, Policy, Rule, jwt, principal};
use crate::place::{Side, Site};

/// Istio's schema allows an AuthorizationPolicy 512 rules.
const RULES_PER_POLICY: usize = 500;

/// STRICT mutual TLS, and ALLOW rules of one value each.
pub(super) fn resources(site: &Site, policy: Policy) -> Result<String> {
    let strict = "  mtls:\n    mode: STRICT\n";
    let mut documents = vec![resource("PeerAuthentication", "strict", strict)];
    if policy.rule == Rule::JwtIssuer {
        let jwks = site.bench.issuer()?.jwks();
        let rule = |index| format!("    - issuer: {}\n      jwks: '{jwks}'\n", jwt::name(index));
        let rules: String = (1..=policy.count).map(rule).collect();
        let spec = format!("  jwtRules:\n{rules}");
        documents.push(resource("RequestAuthentication", "issuers", &spec));
    }
    let rules = rules(policy, site.ip(Side::Client));
    for (index, rules) in rules.chunks(RULES_PER_POLICY).enumerate() {
        let spec = format!("  action: ALLOW\n  rules:\n{}", rules.concat());
        let name = format!("allow-{index:03}");
        documents.push(resource("AuthorizationPolicy", &name, &spec));
    }
    Ok(documents.join("---\n"))
}

fn rules(policy: Policy, client: Ipv4Addr) -> Vec<String> {
    let from = |field, value: String| format!("    - from: [{{source: {{{field}: [{value}]}}}}]\n");
    let to = |path: String| format!("    - to: [{{operation: {{paths: [{path}]}}}}]\n");
    let rule = |index: u16| {
        let matches = index == policy.count && policy.admits_client;
        let [high, low] = index.to_be_bytes();
        match (policy.rule, matches) {
            (Rule::Principal, true) => from("principals", policy.principal()),
            (Rule::Principal, false) => from("principals", principal(&format!("other-{index}"))),
            (Rule::Path, true) => to(PATH.to_owned()),
            (Rule::Path, false) => to(format!("/other-{index}")),
            (Rule::SourceIp, true) => from("ipBlocks", client.to_string()),
            (Rule::SourceIp, false) => from("ipBlocks", format!("10.0.{high}.{low}")),
            (Rule::JwtIssuer, _) => from(
                "requestPrincipals",
                format!("{}/{}", jwt::name(index), jwt::SUBJECT),
            ),
        }
    };
    // Only the number of issuers varies in a JWT policy, so one rule serves.
    let first = match policy.rule {
        Rule::JwtIssuer => policy.count,
        _ => 1,
    };
    (first..=policy.count).map(rule).collect()
}

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "apiVersion: security.istio.io/v1
kind: {kind}
metadata:
  name: {name}
  namespace: default
spec:
{spec}"
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn rules_differ_and_only_the_last_matches() {
        for (rule, value) in [
            (Rule::Principal, "[cluster.local/ns/default/sa/client]"),
            (Rule::Path, "[/echo]"),
            (Rule::SourceIp, "[127.0.0.1]"),
        ] {
            for (admits_client, expected) in [(true, Some(999)), (false, None)] {
                let policy = Policy {
                    admits_client,
                    ..Policy::of(1000, rule)
                };
                let rules = rules(policy, Ipv4Addr::LOCALHOST);
                assert_eq!(rules.iter().collect::<BTreeSet<_>>().len(), 1000);
                assert_eq!(rules.iter().position(|rule| rule.contains(value)), expected);
            }
        }
    }
}
