//! Picks what applies to one workload, and compiles it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::input::{Diagnostic, Diagnostics, Severity};
use crate::jwt::Authenticator;
use crate::ports::PortSet;
use crate::resource::{PeerModes, Resource};
use crate::rule::{Action, Attribute, Layer, Policy, Rule, Text};
use crate::tables::Tables;
use crate::{PathNormalization, Resources, ztunnel};

/// The workload that receives the traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Workload {
    /// Its namespace.
    pub namespace: String,
    /// The labels that selectors are tried on.
    pub labels: BTreeMap<String, String>,
    /// The [`ztunnel::Policy`]s that select it, each as `namespace/name`. While one of them is
    /// missing, everything is denied.
    pub authorization_policies: Vec<String>,
    /// What a gateway stands for, and so the `targetRefs` that select it.
    pub targets: Vec<Target>,
}

/// A resource that a policy's `targetRefs` can name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// Such as `Gateway` or `ServiceEntry`.
    pub kind: String,
    /// The namespace of the policies that can name it.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

pub(crate) struct Compiled {
    pub trust_domain: Box<str>,
    pub path_normalization: PathNormalization,
    pub missing_policy: Option<String>,
    pub peers: PeerModes,
    pub authenticator: Authenticator,
    pub tables: Tables,
    pub inspected_ports: PortSet,
    pub sni_ports: PortSet,
}

pub(crate) fn compile(
    resources: &Resources,
    converted: &[ztunnel::Policy],
    workload: &Workload,
) -> Result<Compiled, Diagnostics> {
    let mut policies = istio_policies(resources, workload)?;
    let named: BTreeSet<&str> = workload
        .authorization_policies
        .iter()
        .map(String::as_str)
        .collect();
    let mut missing = named.clone();
    for policy in converted {
        let key = policy.key();
        missing.remove(&*key);
        if policy.covers(workload) || named.contains(&*key) {
            policies.push(Arc::new(policy.lower()));
        }
    }

    let tables = Tables::new(policies);
    let authenticator = authenticator(resources, workload);
    let ports_of = |test: fn(&Rule) -> bool| {
        PortSet::reached_by(
            tables
                .all_rules()
                .map(|found| found.rule())
                .filter(|rule| test(rule)),
        )
    };
    Ok(Compiled {
        trust_domain: resources.options.trust_domain.as_str().into(),
        path_normalization: resources.options.path_normalization,
        missing_policy: missing.first().map(|key| (*key).to_owned()),
        peers: PeerModes::resolve(resources, workload),
        inspected_ports: match authenticator.is_empty() {
            true => ports_of(|rule| rule.layer() > Layer::Connection),
            false => PortSet::all(),
        },
        sni_ports: ports_of(|rule| {
            rule.conditions()
                .any(|c| c.attribute == Attribute::Text(Text::Sni))
        }),
        authenticator,
        tables,
    })
}

fn istio_policies(
    resources: &Resources,
    workload: &Workload,
) -> Result<Vec<Arc<Policy>>, Diagnostics> {
    let mut policies = Vec::new();
    let mut errors = Diagnostics::default();
    for Resource { metadata, spec } in &resources.authorization {
        if !metadata.selects(workload, &resources.options) {
            continue;
        }
        if spec.action == Action::Custom {
            let message = format!(
                "{}/{} selects this workload, but its CUSTOM action needs an external authorizer, which is not supported",
                spec.namespace, spec.name
            );
            let error =
                Diagnostic::new(Severity::Error, &metadata.file, message).on_line(metadata.line);
            errors.push(error.help("use ALLOW or DENY, or narrow the policy's selector"));
        }
        policies.push(spec.clone());
    }
    if errors.is_empty() {
        Ok(policies)
    } else {
        Err(errors)
    }
}

fn authenticator(resources: &Resources, workload: &Workload) -> Authenticator {
    let selecting = resources
        .request
        .iter()
        .filter(|r| r.metadata.selects(workload, &resources.options));
    let mut selecting: Vec<_> = selecting.collect();
    // The order in which Istio lists them, which settles ties between rules of one issuer.
    selecting.sort_by_key(|r| (r.metadata.namespace != workload.namespace, r.metadata.age()));
    Authenticator::new(
        selecting
            .iter()
            .flat_map(|resource| resource.spec.iter().cloned())
            .collect(),
    )
}
