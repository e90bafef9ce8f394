//! `culvert proxy waypoint`, set up by the arguments and variables of istiod's template.

use std::path::Path;

use anyhow::{Context, Result, bail};
use culvert_control::WaypointSource;
use culvert_mesh::egress::Settings;
use culvert_proxy::ListenerKind;

use super::env::Env;
use super::proxy_config::ProxyConfig;
use super::traffic::TrafficSettings;

/// Where the template mounts the pod's labels, one `KEY="VALUE"` to a line.
const LABELS_FILE: &str = "/etc/istio/pod/labels";
const NAME_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

/// The flags that only a waypoint takes.
#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Options for a waypoint")]
pub(crate) struct WaypointFlags {
    /// The name of its Gateway, if the pod's labels do not give it
    #[arg(long, value_name = "NAME")]
    gateway: Option<String>,
    /// NAMESPACE.svc.DOMAIN, which gives the cluster's domain
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// The log's level is the one for the scope `default`, unless RUST_LOG is set
    #[arg(long = "log_output_level", value_name = "SCOPE:LEVEL,...")]
    log_level: Option<String>,
    /// Log in JSON, unless LOG_FORMAT is set
    #[arg(long = "log_as_json")]
    logs_json: bool,
    /// Changes nothing; istiod passes it for Envoy
    #[arg(long = "serviceCluster", value_name = "NAME")]
    service_cluster: Option<String>,
    /// Changes nothing; istiod passes it for Envoy
    #[arg(long = "proxyLogLevel", value_name = "LEVEL")]
    proxy_log_level: Option<String>,
    /// Changes nothing; istiod passes it for Envoy
    #[arg(long = "proxyComponentLogLevel", value_name = "LEVELS")]
    component_log_levels: Option<String>,
    /// Changes nothing, since ejections are in the log; istiod passes it for Envoy
    #[arg(long = "outlierLogPath", value_name = "FILE")]
    outlier_log: Option<String>,
}

impl WaypointFlags {
    /// Must come before the log starts.
    pub(crate) fn set_log_defaults(&self, env: &mut Env) {
        let mut scopes = self.log_level.iter().flat_map(|it| it.split(','));
        match scopes.find_map(|it| {
            Some(it.strip_prefix("default:").unwrap_or(it)).filter(|it| !it.contains(':'))
        }) {
            Some("none") => env.set_default("RUST_LOG", "off"),
            Some("fatal") => env.set_default("RUST_LOG", "error"),
            Some(level) => env.set_default("RUST_LOG", level),
            None => {}
        }
        if self.logs_json {
            env.set_default("LOG_FORMAT", "json");
        }
    }

    /// Fills the proxy's own variables from the template's.
    pub(super) fn set_defaults(&self, env: &mut Env, proxy_config: &mut ProxyConfig) -> Result<()> {
        let text = |env: &Env, name| anyhow::Ok(env.text(name)?.map(str::to_owned));
        env.set_default("PROXY_MODE", "dedicated");
        // The kubelet's 30 s, less the time for which it serves on after SIGTERM.
        env.set_default("TERMINATION_GRACE_PERIOD_SECONDS", "25");
        for (ours, theirs) in [
            ("CA_ADDRESS", "CA_ADDR"),
            ("NODE_NAME", "ISTIO_META_NODE_NAME"),
            ("ZTUNNEL_RESOURCE_CPU_LIMIT", "ISTIO_CPU_LIMIT"),
        ] {
            text(env, theirs)?.inspect(|value| env.set_default(ours, value));
        }
        // istiod leaves its own address out of PROXY_CONFIG when that is the default.
        let ca = text(env, "CA_ADDR")?.filter(|it| it.starts_with("istiod"));
        proxy_config.discovery_address = proxy_config.discovery_address.take().or(ca);
        let names = ["POD_NAMESPACE", "POD_NAME", "SERVICE_ACCOUNT"].map(|name| text(env, name));
        if let [Ok(Some(namespace)), Ok(Some(name)), Ok(Some(account))] = names {
            env.set_default(
                "PROXY_WORKLOAD_INFO",
                &format!("{namespace}/{name}/{account}"),
            );
        }
        if env.text("KUBERNETES_SERVICE_HOST")?.is_some() {
            env.set_default("CULVERT_L7_POLICY", "true");
        }
        Ok(())
    }

    /// Makes a proxy for one pod a waypoint.
    pub(super) fn apply(
        &self,
        traffic: &mut TrafficSettings,
        egress: &mut Settings,
        env: &Env,
    ) -> Result<WaypointSource> {
        let Some(workload) = &traffic.workload else {
            bail!(
                "a waypoint has no forwards and serves no pods; unset PROXY_MODE, and remove `forwards` and `inbound`"
            );
        };
        let given = self.gateway.clone().or(egress.gateway_name.take());
        let name = given.map_or_else(|| name_in(Path::new(LABELS_FILE)), Ok)?;
        egress.gateway_name = Some(name.clone());
        // Its callers come to it, so it captures nothing.
        (traffic.listeners).retain(|it| matches!(it.kind, ListenerKind::Hbone));
        traffic.dns = None;
        let domain = match &self.domain {
            Some(domain) => {
                (domain.split_once(".svc.").map(|(_, rest)| rest)).with_context(|| {
                    format!("--domain {domain:?} is not like default.svc.cluster.local")
                })?
            }
            None => env.text("CLUSTER_DOMAIN")?.unwrap_or("cluster.local"),
        };
        Ok(WaypointSource {
            namespace: workload.namespace.clone(),
            name,
            domain: domain.to_owned(),
        })
    }
}

fn name_in(labels: &Path) -> Result<String> {
    let text = std::fs::read_to_string(labels).unwrap_or_default();
    let mut values = text
        .lines()
        .filter_map(|line| line.strip_prefix(NAME_LABEL)?.strip_prefix('='));
    let name = values
        .next()
        .map(|quoted| quoted.trim_matches('"').to_owned());
    name.with_context(|| {
        format!(
            "{} has no label {NAME_LABEL}; give --gateway NAME",
            labels.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateways_name_is_read_from_the_pods_labels() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let missing = name_in(file.path()).unwrap_err().to_string();
        assert!(missing.ends_with("give --gateway NAME"), "{missing}");
        let labels = format!("{NAME_LABEL}s=\"other\"\n{NAME_LABEL}=\"front\"\napp=\"web\"");
        std::fs::write(file.path(), labels).unwrap();
        assert_eq!(name_in(file.path()).unwrap(), "front");
    }

    #[test]
    fn the_level_of_istios_default_scope_is_the_logs() {
        for (given, level) in [
            ("ads:debug,default:warn", Some("warn")),
            ("none", Some("off")),
            ("ads:debug", None),
        ] {
            let mut env = Env::new([("OTHER", "")]);
            let flags = WaypointFlags {
                log_level: Some(given.to_owned()),
                ..WaypointFlags::default()
            };
            flags.set_log_defaults(&mut env);
            assert_eq!(env.text("RUST_LOG").unwrap(), level);
        }
    }
}
