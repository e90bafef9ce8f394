//! Transparent capture, set up as ztunnel's dedicated mode is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use culvert_control::{LocalYaml, MeshSource, WorkloadInfo};
use culvert_mesh::{Exposure, HBONE_PORT, OUTBOUND_PORT, PLAINTEXT_PORT};
use socket2::{Domain, Socket, Type};

use super::file::Document;
use super::{Endpoints, Env, Listener, OriginalSource, Role, Traffic};

pub(super) fn is_wanted(env: &Env) -> Result<bool> {
    match env.text("PROXY_MODE")? {
        None => Ok(false),
        Some("dedicated") => Ok(true),
        Some("shared") => bail!(
            "PROXY_MODE=shared needs ZDS and xDS, which Culvert does not support; \
             run one proxy per pod with PROXY_MODE=dedicated"
        ),
        Some(other) => bail!("PROXY_MODE={other:?} is invalid; give dedicated"),
    }
}

pub(super) fn traffic(document: &Document, env: &Env) -> Result<Traffic> {
    if document.workload.name.is_some() || document.workload.namespace.is_some() {
        bail!(
            "under PROXY_MODE=dedicated, PROXY_WORKLOAD_INFO names the workload; remove workload.name and workload.namespace from the file"
        );
    }
    const FORM: &str = "NAMESPACE/NAME/SERVICE-ACCOUNT";
    let info = env
        .parse("PROXY_WORKLOAD_INFO", FORM, workload_info)?
        .with_context(|| format!("PROXY_MODE=dedicated needs PROXY_WORKLOAD_INFO={FORM}"))?;
    let yaml = match (env.raw("LOCAL_XDS_PATH")?, env.raw("LOCAL_XDS")?) {
        (Some(path), None) => LocalYaml::File(path.into()),
        (None, Some(text)) => LocalYaml::Inline(text.to_owned()),
        (Some(_), Some(_)) => bail!("LOCAL_XDS_PATH and LOCAL_XDS are both set; unset one"),
        (None, None) => bail!(
            "PROXY_MODE=dedicated needs the mesh's workloads; set LOCAL_XDS_PATH to ztunnel's local YAML"
        ),
    };

    let any = match env.flag("IPV6_ENABLED")?.unwrap_or_else(has_ipv6) {
        true => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        false => IpAddr::from(Ipv4Addr::UNSPECIFIED),
    };
    let on = |port| SocketAddr::new(any, port);
    let endpoints = document.endpoints(Endpoints {
        admin: Some((Ipv4Addr::LOCALHOST, 15000).into()),
        metrics: Some(on(15020)),
        readiness: Some(on(15021)),
    });
    let roles = [
        (OUTBOUND_PORT, Role::Outbound),
        (PLAINTEXT_PORT, Role::CapturedPlaintext),
        (HBONE_PORT, Role::Hbone),
    ];
    Ok(Traffic {
        listeners: roles
            .map(|(port, role)| Listener {
                address: on(port),
                role,
            })
            .into(),
        endpoints,
        mesh: MeshSource::Local(yaml, info),
        exposure: Exposure::AllPorts {
            admin: endpoints.admin,
            status_ports: endpoints
                .metrics
                .iter()
                .chain(&endpoints.readiness)
                .map(SocketAddr::port)
                .collect(),
        },
        original_source: match env.flag("ENABLE_ORIG_SRC")? {
            None => OriginalSource::Try,
            Some(true) => OriginalSource::Require,
            Some(false) => OriginalSource::Off,
        },
    })
}

fn workload_info(text: &str) -> Option<WorkloadInfo> {
    let parts: Vec<_> = text.split('/').map(str::to_owned).collect();
    let [namespace, name, service_account] = parts.try_into().ok()?;
    Some(WorkloadInfo {
        namespace,
        name,
        service_account,
    })
}

/// False on a kernel that was built or booted without IPv6.
fn has_ipv6() -> bool {
    Socket::new(Domain::IPV6, Type::STREAM, None).is_ok()
}
