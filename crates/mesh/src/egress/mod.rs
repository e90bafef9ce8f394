//! Traffic that leaves the mesh: which hosts are declared, and where their connections go.

mod address;
mod bound;
mod candidate;
mod destination;
mod host;
mod settings;
mod table;
mod target;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use culvert_policy::Engine;
use culvert_yaml::{Diagnostics, Severity};

pub use self::address::{ForbiddenAddress, special_use};
pub use self::destination::{Destination, Evidence, HostSource, Name, ReverseLookup};
pub use self::host::{Endpoint, Host, dns_name};
pub use self::settings::{EgressGateway, Settings};
use self::table::FileEntries;
pub use self::table::{HostTable, MatchError};
pub use self::target::{ExternalHost, ExternalRoute, Target};
use crate::service_entry::{ServiceEntry, check_conflicts};

/// One workload's rules for external hosts.
#[derive(Default)]
pub struct Egress {
    table: HostTable,
    /// At a gateway, the policy for each entry that is the target of some, by namespace and name.
    policies: HashMap<(String, String), Engine>,
    /// At a gateway, the policy for every entry of a namespace whose own are not known.
    namespace_policies: HashMap<String, Engine>,
}

impl Egress {
    /// Declares nothing.
    pub fn empty(settings: Arc<Settings>) -> Self {
        Self {
            table: HostTable::of_files(settings, FileEntries::default()),
            ..Self::default()
        }
    }

    /// Keeps the entries that a workload in `namespace` may use. Fails if two of one namespace
    /// disagree, or one names a gateway that is not configured.
    pub fn new(
        settings: Arc<Settings>,
        entries: &[ServiceEntry],
        namespace: &str,
    ) -> Result<Self, Diagnostics> {
        let (mut declared, mut kept) = (FileEntries::default(), Vec::new());
        for entry in entries {
            let service = &entry.service;
            match (&service.egress_gateway, &settings.gateway_name) {
                (Some(named), Some(ours)) if named != ours => {}
                (Some(_), Some(_)) if !service.is_exported_to(namespace) => {
                    declared.reserve(service)
                }
                _ if !service.is_exported_to(namespace) => {}
                (Some(named), None) if !settings.gateways.contains_key(named) => {
                    let problem =
                        format!("the gateway {named:?} is unknown; list it under egress.gateways");
                    return Err(entry.diagnostic(Severity::Error, &problem).into());
                }
                _ => {
                    declared.add(service);
                    kept.push(entry);
                }
            }
        }
        check_conflicts(kept)?;
        Ok(Self {
            table: HostTable::of_files(settings, declared),
            ..Self::default()
        })
    }

    /// Applies `policy` to the entry `namespace/name`, in place of the gateway's own.
    pub fn set_policy(&mut self, namespace: &str, name: &str, policy: Engine) {
        self.policies
            .insert((namespace.to_owned(), name.to_owned()), policy);
    }

    /// Applies `policy` to every entry of `namespace`, whatever else is set.
    pub fn set_namespace_policy(&mut self, namespace: &str, policy: Engine) {
        self.namespace_policies.insert(namespace.to_owned(), policy);
    }

    /// The policy for `host`, if its entry has one of its own.
    pub fn policy(&self, host: &ExternalHost) -> Option<&Engine> {
        let entry = &host.service;
        let for_all = self.namespace_policies.get(&entry.namespace);
        if for_all.is_some() || self.policies.is_empty() {
            return for_all;
        }
        self.policies
            .get(&(entry.namespace.clone(), entry.name.clone()))
    }

    /// The policies of all the entries that have their own.
    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.policies.values()
    }

    /// Each policy that replaces the gateway's own, under `NAMESPACE/ENTRY` or `NAMESPACE/*`.
    pub fn entry_policies(&self) -> BTreeMap<String, &Engine> {
        let for_all = &self.namespace_policies;
        let own = (self.policies.iter())
            .filter(|((namespace, _), _)| !for_all.contains_key(namespace))
            .map(|((namespace, name), engine)| (format!("{namespace}/{name}"), engine));
        let for_all = (for_all.iter()).map(|(namespace, it)| (format!("{namespace}/*"), it));
        own.chain(for_all).collect()
    }

    /// What the operator has set.
    pub fn settings(&self) -> &Settings {
        &self.table.settings
    }

    /// The declared hosts.
    pub fn table(&self) -> &HostTable {
        &self.table
    }
}
