//! Traffic that leaves the mesh: which hosts are declared, and where their connections go.

mod address;
mod bound;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_policy::entry::{Host, ServiceEntry};
use culvert_policy::{Diagnostics, Engine};

pub use self::address::Forbidden;
pub use self::table::{External, ExternalHost, Name, Table, Target};

/// What an operator has set, beside the entries.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Whether a destination that is neither in the mesh nor declared is refused.
    pub registry_only: bool,
    /// The gateways that entries may name.
    pub gateways: BTreeMap<String, Arc<Relay>>,
    /// This proxy's name, if it is a gateway itself.
    pub gateway_name: Option<String>,
    /// Addresses that lead back to this gateway, such as a load balancer's.
    pub own_addresses: Vec<IpAddr>,
}

/// How to reach an egress gateway.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Relay {
    /// Where it is.
    pub host: Host,
    /// Its HBONE port and the identity that it must prove. `None` is plain TCP, to the port that
    /// the caller dialled.
    pub tunnel: Option<(u16, SpiffeId)>,
}

/// One workload's rules for external hosts.
#[derive(Default)]
pub struct Egress {
    settings: Arc<Settings>,
    table: Table,
    /// At a gateway, the policy for each entry that is the target of some, by namespace and name.
    policies: HashMap<(String, String), Engine>,
}

impl Egress {
    /// Declares nothing.
    pub fn empty(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    /// Keeps the entries that a workload in `namespace` may use. Fails if two cannot be told apart,
    /// or one names a gateway that is not configured.
    pub fn new(
        settings: Arc<Settings>,
        entries: &[ServiceEntry],
        namespace: &str,
    ) -> Result<Self, Diagnostics> {
        let mut table = Table::new(settings.gateway_name.is_some());
        for entry in entries {
            let is_exported =
                (entry.export_to.as_ref()).is_none_or(|to| to.iter().any(|it| it == namespace));
            let added = match (&entry.gateway, &settings.gateway_name) {
                _ if !is_exported => continue,
                (Some(named), Some(ours)) if named != ours => continue,
                (None, _) | (_, Some(_)) => table.add(entry.clone(), None),
                (Some(named), None) => match settings.gateways.get(named) {
                    Some(relay) => table.add(entry.clone(), Some(relay.clone())),
                    None => Err(format!(
                        "the gateway {named:?} is unknown; list it under egress.gateways"
                    )),
                },
            };
            added.map_err(|problem| entry.error(&problem))?;
        }
        Ok(Self {
            table,
            ..Self::empty(settings)
        })
    }

    /// Has the entry `namespace/name` judged by `policy`, in place of the gateway's own.
    pub fn set_policy(&mut self, namespace: &str, name: &str, policy: Engine) {
        self.policies
            .insert((namespace.to_owned(), name.to_owned()), policy);
    }

    /// The policy for `host`, if its entry has one of its own.
    pub fn policy(&self, host: &ExternalHost) -> Option<&Engine> {
        if self.policies.is_empty() {
            return None;
        }
        let entry = &host.service;
        self.policies
            .get(&(entry.namespace.clone(), entry.name.clone()))
    }

    /// What the operator has set.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The declared hosts.
    pub fn table(&self) -> &Table {
        &self.table
    }
}
