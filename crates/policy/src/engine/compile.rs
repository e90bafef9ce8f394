//! Picks what applies to one workload, and compiles it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::ext_authz::{Authorizer, HeaderNames};
use crate::index::ports::PortSet;
use crate::index::tables::{Group, Tables};
use crate::jwt::Authenticator;
use crate::normalize::readings::Proxies;
use crate::resource::PeerModes;
use crate::resource::rule::{Address, Attribute, Layer, Rule, Text};
use crate::{PathNormalization, Resources, Strictness, Workload, ztunnel};

pub(crate) struct Compiled {
    pub trust_domain: Box<str>,
    pub trust_domain_aliases: Box<[String]>,
    pub path_normalization: PathNormalization,
    pub strictness: Strictness,
    /// `None` if every caller is believed, or no rule reads the remote address.
    pub trusted_proxies: Option<Proxies>,
    pub upgrades: Box<[String]>,
    pub missing_policy: Option<String>,
    pub peers: PeerModes,
    /// Present if a CUSTOM policy applies.
    pub authorizer: Option<Authorizer>,
    /// What the application trusts to come from a provider, even one that cannot be asked.
    pub provider_headers: HeaderNames,
    pub authenticator: Authenticator,
    pub tables: Tables,
    pub inspected_ports: PortSet,
    pub tcp_ports: BTreeSet<u16>,
    pub sni_ports: PortSet,
    /// Where an enforced rule tests the host.
    pub host_ports: PortSet,
    pub destination_ip_ports: PortSet,
    /// Where a dry-run or AUDIT rule tests more than the connection.
    pub reported_ports: PortSet,
    pub reported_sni_ports: PortSet,
}

pub(crate) fn compile<'a>(
    resources: &Resources,
    converted: &[ztunnel::Policy],
    workload: &Workload,
    earlier: impl Iterator<Item = &'a Tables>,
) -> Compiled {
    let options = &resources.options;
    let mut policies: Vec<_> = (resources.authorization.iter())
        .filter(|it| it.metadata.selects(workload, options))
        .map(|it| it.spec.clone())
        .collect();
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
            policies.push(Arc::new(policy.lower(options)));
        }
    }

    let tables = Tables::new(policies, earlier);
    let authenticator = authenticator(resources, workload);
    let ports_of = |groups: &[Group], test: fn(&Rule) -> bool| {
        let rules = groups.iter().flat_map(|group| tables.rules(*group));
        PortSet::reached_by(rules.map(|found| found.rule()).filter(|rule| test(rule)))
    };
    let reads_requests = |rule: &Rule| rule.layer() > Layer::Connection;
    let reads_sni = |rule: &Rule| rule.tests(&Attribute::Text(Text::Sni));
    let token_ports = match authenticator.is_empty() {
        true => PortSet::default(),
        false => PortSet::all_but(workload.tcp_ports.iter().copied()),
    };
    // A provider judges requests, even those that a rule picks by their connection alone.
    let checked_ports = token_ports.unite(ports_of(&[Group::Custom], |_| true));
    let named = tables.rules(Group::Custom).filter_map(|it| it.provider());
    let (named, providers) = (BTreeSet::from_iter(named), options.providers.as_ref());
    let provider_headers = providers.map(|all| all.upstream_headers(&named));
    let authorizer = Authorizer::choose(named, providers);
    let doubts_forwarded_for = options.strictness == Strictness::Strict
        && (tables.all_rules()).any(|it| it.rule().tests(&Attribute::Address(Address::Remote)));
    Compiled {
        trust_domain: options.trust_domain.as_str().into(),
        trust_domain_aliases: options.trust_domain_aliases.as_slice().into(),
        path_normalization: options.path_normalization,
        strictness: options.strictness,
        trusted_proxies: doubts_forwarded_for.then(|| Proxies::new(options)),
        upgrades: options.upgrades.as_slice().into(),
        missing_policy: missing.first().map(|key| (*key).to_owned()),
        peers: PeerModes::resolve(resources, workload),
        inspected_ports: ports_of(&Group::ENFORCED, reads_requests).unite(checked_ports),
        tcp_ports: workload.tcp_ports.clone(),
        sni_ports: ports_of(&Group::ENFORCED, reads_sni),
        host_ports: ports_of(&Group::ENFORCED, |rule| {
            [Text::Host, Text::Authority]
                .into_iter()
                .any(|it| rule.tests(&Attribute::Text(it)))
        }),
        destination_ip_ports: ports_of(&Group::ENFORCED, |rule| {
            rule.tests(&Attribute::Address(Address::Destination))
        }),
        reported_ports: ports_of(&Group::REPORTED, reads_requests),
        reported_sni_ports: ports_of(&Group::REPORTED, reads_sni),
        authorizer,
        provider_headers: provider_headers.unwrap_or_default(),
        authenticator,
        tables,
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
