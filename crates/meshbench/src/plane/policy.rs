//! The server's policy, in terms that every adapter can translate.

use culvert_results::format::count;
use serde::Deserialize;

use super::{PATH, PolicyContext, jwt};

/// Istio's schema allows an AuthorizationPolicy 512 rules.
const RULES_PER_POLICY: usize = 500;
const GRPC_PATH: &str = "/fgrpc.PingServer/Ping";

/// What each entry of the policy matches on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Rule {
    Principal,
    Path,
    SourceIp,
    /// Subjects of one issuer's tokens.
    RequestPrincipal,
    /// Issuers, under a single rule that allows the last one's subject.
    JwtIssuer,
}

/// What each entry is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Shape {
    /// A value of a single rule.
    Values,
    #[default]
    Rules,
    Policies,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Action {
    /// The load matches only the last entry.
    #[default]
    Allow,
    /// The load matches no entry.
    Deny,
}

/// `count` entries, of which only the last can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub(crate) rule: Rule,
    pub(crate) count: u16,
    pub(crate) shape: Shape,
    pub(crate) action: Action,
    /// False in the copy that a proof expects to refuse the client.
    pub(crate) admits_client: bool,
    /// Whether the last path but one is that of the gRPC load.
    pub(crate) admits_grpc: bool,
}

/// The values of each rule of one AuthorizationPolicy.
pub(super) type Rules = Vec<Vec<String>>;

impl Policy {
    /// Admits the client's identity and no other.
    pub(crate) const CLIENT_ONLY: Self = Self::of(1, Rule::Principal);

    pub(crate) const fn of(count: u16, rule: Rule) -> Self {
        Self {
            rule,
            count,
            shape: Shape::Rules,
            action: Action::Allow,
            admits_client: true,
            admits_grpc: false,
        }
    }

    /// Such as "1,000 path rules".
    pub(crate) fn description(self) -> String {
        let subject = match self.rule {
            Rule::Principal => "principal",
            Rule::Path => "path",
            Rule::SourceIp => "source-IP",
            Rule::RequestPrincipal => "request-principal",
            Rule::JwtIssuer => "JWT",
        };
        let [one, many] = match (self.rule, self.shape) {
            (Rule::JwtIssuer, _) => ["issuer", "issuers"],
            (_, Shape::Values) => ["value", "values"],
            (_, Shape::Rules) => ["rule", "rules"],
            (_, Shape::Policies) => ["policy", "policies"],
        };
        let noun = if self.count == 1 { one } else { many };
        format!("{} {subject} {noun}", count(self.count.into()))
    }

    /// Whether a proxy must parse requests to enforce it.
    pub(crate) fn reads_http(self) -> bool {
        !matches!(self.rule, Rule::Principal | Rule::SourceIp)
    }

    /// How many JWT issuers are trusted. The load's token is from the last.
    pub(super) fn issuers(self) -> u16 {
        match self.rule {
            Rule::JwtIssuer => self.count,
            Rule::RequestPrincipal => 1,
            _ => 0,
        }
    }

    /// The entries, divided into policies and rules.
    pub(super) fn policies(self, policy_context: PolicyContext) -> Vec<Rules> {
        let entries = self.entries(policy_context);
        let per_policy = match self.shape {
            Shape::Values => return vec![vec![entries]],
            Shape::Rules => RULES_PER_POLICY,
            Shape::Policies => 1,
        };
        let rules = |entries: &[String]| entries.chunks(1).map(<[_]>::to_vec).collect();
        entries.chunks(per_policy).map(rules).collect()
    }

    pub(super) fn entries(self, policy_context: PolicyContext) -> Vec<String> {
        let principal =
            |account: &str| format!("cluster.local/ns/{}/sa/{account}", policy_context.namespace);
        let last_matches = self.admits_client == (self.action == Action::Allow);
        let entry = |index: u16| {
            let [high, low] = index.to_be_bytes();
            let issuer = jwt::name(self.issuers());
            match (self.rule, index == self.count && last_matches) {
                (Rule::Principal, true) => principal("client"),
                (Rule::Principal, false) => principal(&format!("other-{index}")),
                (Rule::Path, true) => PATH.to_owned(),
                (Rule::Path, false) if self.admits_grpc && index + 1 == self.count => {
                    GRPC_PATH.to_owned()
                }
                (Rule::Path, false) => format!("/other-{index}"),
                (Rule::SourceIp, true) => policy_context.client.to_string(),
                (Rule::SourceIp, false) => format!("10.0.{high}.{low}"),
                (Rule::RequestPrincipal, false) => format!("{issuer}/other-{index}"),
                (Rule::RequestPrincipal | Rule::JwtIssuer, _) => {
                    format!("{issuer}/{}", jwt::SUBJECT)
                }
            }
        };
        let first = match self.rule {
            Rule::JwtIssuer => self.count,
            _ => 1,
        };
        (first..=self.count).map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::plane::Issuer;

    fn policy_context(issuer: &Issuer) -> PolicyContext<'_> {
        PolicyContext {
            client: [127, 0, 0, 1].into(),
            namespace: "default",
            issuer,
        }
    }

    #[test]
    fn entries_differ_and_only_the_last_can_match() {
        for (rule, value) in [
            (Rule::Principal, "cluster.local/ns/default/sa/client"),
            (Rule::Path, "/echo"),
            (Rule::SourceIp, "127.0.0.1"),
            (Rule::RequestPrincipal, "issuer-1/subject"),
        ] {
            for (action, admits_client, expected) in [
                (Action::Allow, true, Some(999)),
                (Action::Allow, false, None),
                (Action::Deny, true, None),
                (Action::Deny, false, Some(999)),
            ] {
                let policy = Policy {
                    action,
                    admits_client,
                    ..Policy::of(1000, rule)
                };
                let entries = policy.entries(policy_context(&Issuer::default()));
                assert_eq!(entries.iter().collect::<BTreeSet<_>>().len(), 1000);
                assert_eq!(entries.iter().position(|entry| entry == value), expected);
            }
        }
    }

    #[test]
    fn the_shape_deals_out_the_entries() {
        for (shape, expected) in [
            (Shape::Values, [1, 1, 1000]),
            (Shape::Rules, [2, 500, 1]),
            (Shape::Policies, [1000, 1, 1]),
        ] {
            let policy = Policy {
                shape,
                ..Policy::of(1000, Rule::Path)
            };
            let all = policy.policies(policy_context(&Issuer::default()));
            assert_eq!([all.len(), all[0].len(), all[0][0].len()], expected);
        }
    }
}
