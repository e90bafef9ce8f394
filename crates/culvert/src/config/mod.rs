//! Flags, the configuration file and ztunnel's environment, resolved into one checked [`Plan`].
//!
//! A flag overrides the file, and the file overrides the environment.

mod capture;
mod egress;
mod env;
mod explicit;
mod file;
mod istiod;
pub(crate) mod kube;
mod limits;
mod plan;
mod policy;
mod proxy_config;
mod scalar;
pub(crate) mod strictness;
#[cfg(test)]
mod tests;
mod tls;
mod traffic;
mod tuning;
mod upgrade;
mod waypoint;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use culvert_control::{CertificateSource, MeshSource, Sources};
use culvert_yaml::File;

pub(crate) use self::env::Env;
use self::file::Document;
pub(crate) use self::plan::{Dns, Endpoints, OwnPod, Plan, RecordLayer, Tunnels};
pub(crate) use self::policy::{ExposedPorts, PolicySettings};
use self::proxy_config::ProxyConfig;
use self::traffic::TrafficSettings;
use self::waypoint::WaypointFlags;

pub(crate) const RESOLV_CONF: &str = "/etc/resolv.conf";

/// The flags of `culvert proxy`.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct Flags {
    /// `waypoint` runs a waypoint; `ztunnel` changes nothing, and Istio's chart passes it
    #[arg(value_name = "ztunnel|waypoint", value_parser = role)]
    role: Option<Role>,
    /// The proxy's YAML file; without it, ztunnel's environment sets up transparent capture
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that holds cert-chain.pem, key.pem and root-cert.pem
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// A file or folder of Istio security resources, and of a waypoint's routes
    #[arg(long, value_name = "PATH")]
    policies: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) waypoint: WaypointFlags,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Role {
    Ztunnel,
    Waypoint,
}

fn role(word: &str) -> Result<Role, &'static str> {
    match word {
        "ztunnel" => Ok(Role::Ztunnel),
        "waypoint" => Ok(Role::Waypoint),
        _ => Err("a configuration file goes after --config"),
    }
}

/// Reads the configuration file, if there is one, and checks everything that needs no other file.
pub(crate) fn resolve(flags: Flags, env: &mut Env) -> Result<Plan> {
    refuse_unsupported(env)?;
    let mut proxy_config = ProxyConfig::read(env)?;
    let is_waypoint = flags.role == Some(Role::Waypoint);
    if is_waypoint {
        flags.waypoint.set_defaults(env, &mut proxy_config)?;
    } else if flags.waypoint != WaypointFlags::default() {
        bail!("some of these options are for a waypoint; run `culvert proxy waypoint`");
    }
    let file = flags.config.as_deref().map(File::read).transpose()?;
    let document = match &file {
        Some(file) => file::parse(file)?,
        None => Document::default(),
    };
    if let (Some(file), Some(gateway), true) = (&file, &document.gateway, document.has_traffic()) {
        let message = "a gateway has no `forwards` or `inbound`; run another proxy for those";
        return Err(egress::error(file, gateway, message).into());
    }
    if !document.has_traffic() && (file.is_none() || capture::mode(env)?.is_some()) {
        istiod::set_defaults(env, proxy_config.discovery_address.as_deref())?;
    }
    let env = &*env;
    let mut traffic = match (&file, capture::mode(env)?) {
        (Some(file), Some((_, variable))) if document.has_traffic() => bail!(
            "{} has forwards or inbound ports, but {variable} asks for transparent capture; \
             remove one of the two",
            file.name
        ),
        (_, Some((mode, _))) => capture::traffic(mode, (&document, &proxy_config), env)?,
        (Some(file), None) => explicit::traffic(&document, file)?,
        (None, None) => bail!(
            "nothing to proxy: give --config FILE for explicit forwards, PROXY_MODE=dedicated \
             for transparent capture in one pod, or XDS_ADDRESS and CA_ADDRESS for a node's pods"
        ),
    };

    let folder = flags
        .config
        .as_deref()
        .and_then(Path::parent)
        .unwrap_or(Path::new(""));
    let beside_file = |path: &Option<PathBuf>| path.as_ref().map(|path| folder.join(path));
    let is_node = traffic.agent.is_some();
    let certificates = certificates(
        flags.cert_dir.or(beside_file(&document.cert_dir)),
        &traffic,
        env,
    )?;
    let policies = flags.policies.or(beside_file(&document.policies));
    let policy = policy::source(&document, file.as_ref(), policies, env)?;
    if is_node && policy.path.is_some() {
        bail!(
            "a node proxy cannot use policy files, since they do not give each pod's labels; \
             set CULVERT_L7_POLICY=true to read the policies from Kubernetes"
        );
    }
    if is_node && !policy.tcp_ports.is_empty() {
        bail!(
            "a node proxy cannot use workload.tcpPorts; declare each port's protocol in its Service"
        );
    }
    if policy.kube.is_some() && traffic.workload.is_none() && !is_node {
        bail!(
            "CULVERT_L7_POLICY needs transparent capture; with explicit forwards, use --policies"
        );
    }
    let mut egress = egress::settings(&document, file.as_ref(), env)?;
    let waypoint = is_waypoint.then(|| flags.waypoint.apply(&mut traffic, &mut egress, env));
    let waypoint = waypoint.transpose()?;
    if egress.gateway_name.is_some() {
        if is_node {
            bail!("a gateway serves no pods; set PROXY_MODE=dedicated and PROXY_WORKLOAD_INFO");
        }
        if matches!(traffic.mesh, MeshSource::Xds(_))
            && policy.kube.is_none()
            && policy.path.is_none()
        {
            bail!(
                "istiod does not send a waypoint's policies, so they would be ignored; \
                 set CULVERT_L7_POLICY=true to read them from Kubernetes, or give --policies"
            );
        }
    }
    let resolv_conf = std::fs::read_to_string(RESOLV_CONF).unwrap_or_default();
    let name_servers = match &document.egress.nameservers[..] {
        [] => culvert_dns::name_servers(&resolv_conf),
        given => given.iter().map(|server| server.0).collect(),
    };
    let node = env.text("NODE_NAME")?.unwrap_or_default();

    // A proxy that lists no peers cannot tell a departed one from a quiet one.
    let series_expiry = match traffic.mesh {
        MeshSource::Standalone { .. } => Duration::from_secs(60 * 60),
        _ => Duration::from_secs(5 * 60),
    };

    Ok(Plan {
        sources: Sources {
            certificates,
            revocations: env.raw("CRL_PATH")?.map(PathBuf::from),
            mesh: traffic.mesh,
            workload: traffic.workload,
            node: is_node.then(|| node.to_owned()),
            inbound_ports: traffic.inbound_ports,
            policy,
            egress: egress.into(),
            waypoint,
        },
        workload_name_servers: match document.has_traffic() {
            true => name_servers.clone(),
            false => culvert_dns::name_servers(&resolv_conf),
        },
        name_servers,
        search_list: culvert_dns::SearchList::new(&resolv_conf),
        tls: tls::settings(env)?,
        own_pod: traffic.own_pod,
        localhost_app_tunnel: env.flag("LOCALHOST_APP_TUNNEL")?.unwrap_or(true),
        logs_verdicts: env.flag("AUTHZ_POLICY_INFO_LOGGING")?.unwrap_or(false),
        listeners: traffic.listeners,
        agent: traffic.agent,
        dns: traffic.dns,
        workload_wait: env
            .duration("CULVERT_WORKLOAD_WAIT", 0..=600)?
            .unwrap_or(Duration::from_secs(5)),
        endpoints: traffic.endpoints,
        tunnels: tuning::tunnels(env, tls::record_layer(document.record_layer), is_node)?,
        sockets: tuning::sockets(env, traffic.original_source, is_node)?,
        limits: limits::limits(env, is_node)?,
        stated_cores: tuning::stated_cores(env)?,
        workers: tuning::workers(
            env,
            document.workers.map(|count| count.0),
            proxy_config.concurrency,
        )?,
        drain_deadline: match document.drain_deadline {
            Some(deadline) => deadline.0,
            None => tuning::drain_deadline(env)?,
        },
        hands_over: env.flag("CULVERT_HANDOVER")?.unwrap_or(true),
        reporting: culvert_proxy::metrics::Reporting {
            access_log: document.access_log.unwrap_or(true),
            http_access_log: (document.http_access_log)
                .or(env.flag("CULVERT_HTTP_ACCESS_LOG")?)
                .unwrap_or(false),
            http_metrics: (document.http_metrics)
                .or(env.flag("CULVERT_HTTP_METRICS")?)
                .unwrap_or(false),
        },
        series_expiry: env
            .duration("CULVERT_SERIES_EXPIRY", 1..=tuning::MAX_SECONDS)?
            .unwrap_or(series_expiry),
        response_baggage: env.flag("ENABLE_RESPONSE_BAGGAGE")?.unwrap_or(true),
    })
}

/// A folder if one is given, and else the CA. Only the mesh can say what to ask the CA for.
fn certificates(
    folder: Option<PathBuf>,
    traffic: &TrafficSettings,
    env: &Env,
) -> Result<CertificateSource> {
    const FOLDER: &str =
        "give --cert-dir DIR, or certDir in the file (`culvert ca issue` makes such a folder)";
    let is_node = traffic.agent.is_some();
    match (folder, &traffic.mesh) {
        (Some(_), _) if is_node => bail!(
            "a node proxy needs a certificate for each pod; set CA_ADDRESS in place of a certificate \
             folder, or serve one pod with PROXY_MODE=dedicated"
        ),
        (Some(folder), _) => Ok(CertificateSource::Folder(folder)),
        (None, MeshSource::Standalone { .. }) => bail!("no certificates: {FOLDER}"),
        (None, _) if env.flag("FAKE_CA")? == Some(true) => {
            bail!(
                "FAKE_CA serves only ztunnel's own tests; unset it and set CA_ADDRESS, or {FOLDER}"
            )
        }
        (None, _) => match istiod::ca(env, is_node)? {
            Some(ca) => Ok(CertificateSource::Ca(ca)),
            None if is_node => bail!("no certificates: set CA_ADDRESS to istiod"),
            None => bail!("no certificates: set CA_ADDRESS to istiod, or {FOLDER}"),
        },
    }
}

/// Running on without something that was asked for would mislead.
fn refuse_unsupported(env: &Env) -> Result<()> {
    if env.flag("XDS_ON_DEMAND")? == Some(true) {
        bail!("XDS_ON_DEMAND is true, but Culvert always takes the whole mesh; set it to false");
    }
    Ok(())
}
