//! Authorization policies in the form that istiod sends to ztunnel and that its local YAML uses.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::rule::{self, Address, Attribute, Clause, Condition, Entry, Pattern, Rule, Text, Value};
use super::trust_domain;
use crate::{Options, Workload};

/// A connection-level authorization policy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Policy {
    /// The name, unique within the namespace.
    pub name: String,
    /// The namespace that holds the policy.
    pub namespace: String,
    /// The workloads it applies to.
    pub scope: Scope,
    /// What a match does.
    pub action: Action,
    /// Whether a match is only reported.
    pub dry_run: bool,
    /// Any rule may match; a rule needs all of its clauses; a clause needs one of its matches.
    /// An empty rule or clause holds, but an empty [`Match`] does not.
    pub rules: Vec<Vec<Vec<Match>>>,
}

/// The workloads that a [`Policy`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Scope {
    /// All of them.
    Global,
    /// Those in the policy's namespace.
    Namespace,
    /// Those that name it in [`Workload::authorization_policies`].
    WorkloadSelector,
}

/// What a matching [`Policy`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Action {
    /// Admits the connection, unless another policy denies it.
    Allow,
    /// Refuses the connection.
    Deny,
}

/// Conditions that must all hold. An empty list is no condition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[expect(missing_docs, reason = "the fields are those of Istio's protocol")]
pub struct Match {
    pub namespaces: Vec<StringMatch>,
    pub not_namespaces: Vec<StringMatch>,
    pub service_accounts: Vec<ServiceAccount>,
    pub not_service_accounts: Vec<ServiceAccount>,
    pub principals: Vec<StringMatch>,
    pub not_principals: Vec<StringMatch>,
    pub source_ips: Vec<IpNet>,
    pub not_source_ips: Vec<IpNet>,
    pub destination_ips: Vec<IpNet>,
    pub not_destination_ips: Vec<IpNet>,
    pub destination_ports: Vec<u16>,
    pub not_destination_ports: Vec<u16>,
}

/// A test on a string, in which a star is an ordinary character.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum StringMatch {
    /// The whole string.
    Exact(String),
    /// Its start.
    Prefix(String),
    /// Its end.
    Suffix(String),
    /// Any string but the empty one.
    Presence(),
}

/// A service account, in any trust domain.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ServiceAccount {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub service_account: String,
}

impl Policy {
    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn covers(&self, workload: &Workload) -> bool {
        match self.scope {
            Scope::Global => true,
            Scope::Namespace => self.namespace == workload.namespace,
            Scope::WorkloadSelector => false,
        }
    }

    pub(crate) fn lower(&self, options: &Options) -> rule::Policy {
        let clause = |matches: &Vec<Match>| Clause {
            entries: matches.iter().filter_map(|it| it.lower(options)).collect(),
        };
        let rule = |clauses: &Vec<Vec<Match>>| Rule {
            line: 0,
            clauses: clauses
                .iter()
                .filter(|matches| !matches.is_empty())
                .map(clause)
                .collect(),
        };
        rule::Policy {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            file: None,
            action: match self.action {
                Action::Allow => rule::Action::Allow,
                Action::Deny => rule::Action::Deny,
            },
            dry_run: self.dry_run,
            provider: None,
            rules: self.rules.iter().map(rule).collect(),
        }
    }
}

impl Match {
    /// `None` for a match without fields, which never holds.
    fn lower(&self, options: &Options) -> Option<Entry> {
        let Self {
            namespaces,
            not_namespaces,
            service_accounts,
            not_service_accounts,
            principals,
            not_principals,
            source_ips,
            not_source_ips,
            destination_ips,
            not_destination_ips,
            destination_ports,
            not_destination_ports,
        } = self;
        let account = |a: &ServiceAccount| Value::account(&a.namespace, &a.service_account);
        let network = |network: &IpNet| Value::Network(network.trunc());
        let conditions: Box<[_]> = [
            field(
                Attribute::Text(Text::PeerNamespace),
                namespaces,
                not_namespaces,
                pattern,
            ),
            field(
                Attribute::ServiceAccount,
                service_accounts,
                not_service_accounts,
                account,
            ),
            field(
                Attribute::Text(Text::Principal),
                &with_aliases(principals, options),
                &with_aliases(not_principals, options),
                pattern,
            ),
            field(
                Attribute::Address(Address::Source),
                source_ips,
                not_source_ips,
                network,
            ),
            field(
                Attribute::Address(Address::Destination),
                destination_ips,
                not_destination_ips,
                network,
            ),
            field(
                Attribute::Port,
                destination_ports,
                not_destination_ports,
                |&port| Value::Port(port),
            ),
        ]
        .into_iter()
        .flatten()
        .flatten()
        .collect();
        (!conditions.is_empty()).then_some(Entry { conditions })
    }
}

fn field<T>(
    attribute: Attribute,
    wanted: &[T],
    unwanted: &[T],
    value: impl Fn(&T) -> Value,
) -> [Option<Condition>; 2] {
    [(false, wanted), (true, unwanted)].map(|(negated, values)| {
        (!values.is_empty()).then(|| Condition {
            attribute: attribute.clone(),
            negated,
            values: values.iter().map(&value).collect(),
            line: 0,
        })
    })
}

/// istiod leaves aliases out of this form, so a caller could escape a DENY under another name.
fn with_aliases(principals: &[StringMatch], options: &Options) -> Vec<StringMatch> {
    let mut all = Vec::with_capacity(principals.len());
    for principal in principals {
        let aliases = |text| trust_domain::aliases(text, options).into_iter();
        match principal {
            StringMatch::Exact(text) => all.extend(aliases(text).map(StringMatch::Exact)),
            StringMatch::Prefix(text) => all.extend(aliases(text).map(StringMatch::Prefix)),
            other => all.push(other.clone()),
        }
    }
    all
}

fn pattern(test: &StringMatch) -> Value {
    Value::Pattern(match test {
        StringMatch::Exact(text) => Pattern::Exact(text.as_str().into()),
        StringMatch::Prefix(text) => Pattern::Prefix(text.as_str().into()),
        StringMatch::Suffix(text) => Pattern::Suffix(text.as_str().into()),
        StringMatch::Presence() => Pattern::NonEmpty,
    })
}
