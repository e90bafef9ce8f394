//! The settings that decide which policies a proxy reads, and what it makes of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use culvert_control::PolicySource;
use culvert_identity::{PemFiles, SpiffeId};
use culvert_mesh::egress::Settings;
use culvert_policy::Strictness;
use culvert_policy::ext_authz::Providers;
use culvert_yaml::File;

use super::file::{self, Document};
use super::{Env, egress, kube, strictness, upgrade};

/// What the policy commands need of a proxy's configuration.
pub(crate) struct PolicySettings {
    pub(crate) source: PolicySource,
    /// `None` for a proxy that reads no ServiceEntries.
    pub(crate) egress: Option<Arc<Settings>>,
    /// `None` if it comes from the certificate or from `PROXY_WORKLOAD_INFO`.
    pub(crate) namespace: Option<String>,
    /// That of the certificate, if it can be read.
    pub(crate) identity: Option<SpiffeId>,
    pub(crate) exposed_ports: ExposedPorts,
    pub(crate) is_gateway: bool,
}

/// The only ports that callers reach, and whether each takes plaintext. `None` is every port.
#[derive(Default)]
pub(crate) struct ExposedPorts(Option<BTreeMap<u16, bool>>);

impl ExposedPorts {
    /// Fails, saying why, if the proxy would refuse this caller without asking its policies.
    pub(crate) fn check(&self, port: u16, is_plaintext: bool) -> Result<(), String> {
        match self.0.as_ref().map(|ports| ports.get(&port)) {
            Some(None) => Err(format!(
                "port {port} is not in inbound.ports, so the proxy refuses every caller; give one that is"
            )),
            Some(Some(false)) if is_plaintext => Err(format!(
                "port {port} has no `plaintext` listener, so every caller has an identity; give a principal"
            )),
            _ => Ok(()),
        }
    }
}

impl PolicySettings {
    pub(crate) fn read(path: &Path, env: &Env) -> Result<Self> {
        let file = File::read(path)?;
        let document = file::parse(&file)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let policies = document.policies.as_ref().map(|path| folder.join(path));
        let egress = egress::settings(&document, Some(&file), env)?;
        let credentials = (document.cert_dir.as_ref())
            .and_then(|dir| PemFiles::read(&folder.join(dir)).ok()?.parse().ok());
        let ports = document.inbound.iter().flat_map(|it| &it.value.ports);
        let ports = ports.map(|it| (it.value.port.0, it.value.plaintext.is_some()));
        Ok(Self {
            identity: credentials.map(|it| it.id().clone()),
            exposed_ports: ExposedPorts(document.has_traffic().then(|| ports.collect())),
            is_gateway: document.gateway.is_some(),
            source: source(&document, Some(&file), policies, env)?,
            egress: (!document.has_traffic()).then(|| egress.into()),
            namespace: document.workload.namespace.map(|name| name.0),
        })
    }
}

pub(super) fn source(
    document: &Document,
    file: Option<&File>,
    path: Option<PathBuf>,
    env: &Env,
) -> Result<PolicySource> {
    let defaults = PolicySource::default();
    let (strictness, trusted_proxies) = strictness::resolve(
        document.policy.trusted_proxies.as_deref(),
        document.policy.trusted_proxy_principals.as_deref(),
        env,
    )?;
    let labels = match document.workload.labels.clone() {
        Some(labels) if !labels.is_empty() => Some(labels),
        none => env.labels()?.or(none),
    };
    let mut providers = Providers::default();
    if let Some(file) = file {
        for entry in &document.extension_providers {
            (providers.add(&entry.value)).map_err(|why| egress::error(file, entry, why))?;
        }
    }
    Ok(PolicySource {
        path,
        states_labels: labels.is_some(),
        labels: labels.unwrap_or_default(),
        root_namespace: document
            .policy
            .root_namespace
            .as_ref()
            .map(|name| name.0.clone())
            .or(env.text("CULVERT_ROOT_NAMESPACE")?.map(str::to_owned)),
        tcp_ports: (document.workload.tcp_ports.iter())
            .map(|port| port.0)
            .collect(),
        trust_domain_aliases: (document.policy.trust_domain_aliases.iter())
            .map(|name| name.0.clone())
            .collect(),
        path_normalization: document.policy.path_normalization,
        strictness,
        allows_waypoint_bypass: (env.flag("CULVERT_ALLOW_WAYPOINT_BYPASS")?)
            .unwrap_or(strictness == Strictness::Istio),
        trusted_proxies,
        upgrades: upgrade::resolve(document.policy.upgrades.as_deref(), env)?,
        providers,
        jwks_refresh: document
            .policy
            .jwks_refresh
            .map_or(defaults.jwks_refresh, |period| period.0),
        kube: kube::source(env)?,
    })
}
