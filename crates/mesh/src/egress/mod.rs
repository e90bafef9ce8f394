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

use std::sync::Arc;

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
}

impl Egress {
    /// Declares nothing.
    pub fn empty(settings: Arc<Settings>) -> Self {
        Self {
            table: HostTable::of_files(settings, FileEntries::default()),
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
        })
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
