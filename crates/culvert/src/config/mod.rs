//! Flags, the configuration file and ztunnel's environment, resolved into one checked [`Plan`].
//!
//! A flag overrides the file, and the file overrides the environment.

mod capture;
mod env;
mod explicit;
mod file;
#[cfg_attr(not(test), expect(dead_code, reason = "node mode will call it"))]
mod istiod;
mod kube;
mod plan;
mod scalar;
#[cfg(test)]
mod tests;
mod tuning;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use culvert_control::{MeshSource, PolicySource, Sources};
use culvert_mesh::Exposure;
use culvert_policy::input::File;

pub(crate) use self::env::Env;
use self::file::Document;
pub(crate) use self::plan::*;

/// The flags of `culvert proxy`.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct Flags {
    /// The proxy's YAML file; without it, ztunnel's environment sets up transparent capture
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that holds cert-chain.pem, key.pem and root-cert.pem
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// A file or folder of Istio security resources
    #[arg(long, value_name = "PATH")]
    policies: Option<PathBuf>,
}

/// The part of a plan that depends on how traffic arrives.
struct Traffic {
    listeners: Vec<Listener>,
    endpoints: Endpoints,
    mesh: MeshSource,
    exposure: Exposure,
    original_source: OriginalSource,
}

/// Reads the configuration file, if there is one, and checks everything that needs no other file.
pub(crate) fn resolve(flags: Flags, env: &Env) -> Result<Plan> {
    refuse_unsupported(env)?;
    let file = flags.config.as_deref().map(File::read).transpose()?;
    let document = match &file {
        Some(file) => file::parse(file)?,
        None => Document::default(),
    };
    let traffic = match (&file, capture::is_wanted(env)?) {
        (Some(file), true) if document.has_traffic() => bail!(
            "{} has forwards or inbound ports, but PROXY_MODE=dedicated asks for transparent capture; \
             remove one of the two",
            file.name
        ),
        (_, true) => capture::traffic(&document, env)?,
        (Some(file), false) => explicit::traffic(&document, file)?,
        (None, false) => bail!(
            "nothing to proxy: give --config FILE for explicit forwards, or set PROXY_MODE=dedicated \
             for transparent capture (ztunnel's shared node mode is not supported)"
        ),
    };

    let folder = flags
        .config
        .as_deref()
        .and_then(Path::parent)
        .unwrap_or(Path::new(""));
    let beside_file = |path: &Option<PathBuf>| path.as_ref().map(|path| folder.join(path));
    let cert_dir = flags.cert_dir.or(beside_file(&document.cert_dir)).context(
        "no certificates: give --cert-dir DIR, or certDir in the file (`culvert ca issue` makes such a \
         folder; CA_ADDRESS and FAKE_CA are not used)",
    )?;
    let defaults = PolicySource::default();
    let policy = PolicySource {
        path: flags.policies.or(beside_file(&document.policies)),
        labels: if document.workload.labels.is_empty() {
            env.labels()?
        } else {
            document.workload.labels.clone()
        },
        root_namespace: document
            .policy
            .root_namespace
            .as_ref()
            .map(|name| name.0.clone()),
        path_normalization: document.policy.path_normalization,
        jwks_refresh: document
            .policy
            .jwks_refresh
            .map_or(defaults.jwks_refresh, |period| period.0),
    };

    Ok(Plan {
        sources: Sources {
            cert_dir,
            mesh: traffic.mesh,
            exposure: traffic.exposure,
            policy,
        },
        listeners: traffic.listeners,
        endpoints: traffic.endpoints,
        tunnels: tuning::tunnels(env, document.record_layer)?,
        sockets: tuning::sockets(env, traffic.original_source)?,
        workers: tuning::workers(env, document.workers.map(|count| count.0))?,
        drain_deadline: match document.drain_deadline {
            Some(deadline) => deadline.0,
            None => tuning::drain_deadline(env)?,
        },
        access_log: document.access_log.unwrap_or(true),
        response_baggage: env.flag("ENABLE_RESPONSE_BAGGAGE")?.unwrap_or(true),
    })
}

/// Running on without something that was asked for could let the wrong caller in.
fn refuse_unsupported(env: &Env) -> Result<()> {
    for (name, feature) in [
        ("XDS_ADDRESS", "xDS (use LOCAL_XDS_PATH)"),
        ("CRL_PATH", "certificate revocation lists"),
        ("COMPLIANCE_POLICY", "compliance policies"),
    ] {
        if env.text(name)?.is_some() {
            bail!("{name} is set, but Culvert does not support {feature}; set it empty");
        }
    }
    for (name, supported, feature) in [
        ("ISTIO_META_DNS_CAPTURE", false, "DNS capture"),
        ("XDS_ON_DEMAND", false, "xDS"),
        ("TLS12_ENABLED", false, "TLS 1.2 on tunnels"),
        ("UNSTABLE_ENABLE_SOCKS5", false, "SOCKS5"),
        ("ENABLE_PROXY", true, "running as a DNS server alone"),
    ] {
        if env.flag(name)? == Some(!supported) {
            bail!(
                "{name} is {}, but Culvert does not support {feature}; set it to {supported}",
                !supported
            );
        }
    }
    if env
        .text("PROXY_CONFIG")?
        .is_some_and(|config| config != "{}")
    {
        bail!(
            "PROXY_CONFIG is set, but Culvert does not read it; unset it, and put ports and workers in --config"
        );
    }
    Ok(())
}
