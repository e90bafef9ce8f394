//! Transparent capture, for one pod or for all of a node's, set up as ztunnel is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use culvert_control::{LocalYaml, MeshSource, WorkloadInfo};
use culvert_mesh::{HBONE_PORT, InboundPorts, OUTBOUND_PORT, PLAINTEXT_PORT};
use culvert_proxy::{Listener, ListenerKind, OriginalSource};
use socket2::{Domain, Socket, Type};

use super::file::Document;
use super::{Dns, Endpoints, Env, OwnPod, ProxyConfig, TrafficSettings, istiod};

/// Where Istio's chart mounts the CNI agent's socket.
const AGENT_SOCKET: &str = "/var/run/ztunnel/ztunnel.sock";
/// Where Istio's rules send DNS queries, on loopback.
const DNS_PORT: u16 = 15053;
const SOCKS5_PORT: u16 = 15080;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// In one pod's own network namespace.
    Dedicated,
    /// In the namespaces that the CNI agent hands over.
    Shared,
}

/// The mode that the environment asks for, if any, and the variable that does so.
pub(super) fn mode(env: &Env) -> Result<Option<(Mode, &'static str)>> {
    Ok(match env.text("PROXY_MODE")? {
        Some("dedicated") => Some((Mode::Dedicated, "PROXY_MODE=dedicated")),
        Some("shared") => Some((Mode::Shared, "PROXY_MODE=shared")),
        Some(other) => bail!("PROXY_MODE={other:?} is invalid; give dedicated or shared"),
        // Istio's chart names no mode.
        None if env.text("XDS_ADDRESS")?.is_some() => Some((Mode::Shared, "XDS_ADDRESS")),
        None => None,
    })
}

pub(super) fn traffic(
    mode: Mode,
    (document, proxy_config): (&Document, &ProxyConfig),
    env: &Env,
) -> Result<TrafficSettings> {
    if document.workload.name.is_some() || document.workload.namespace.is_some() {
        bail!(
            "under transparent capture, the mesh names the workload; remove workload.name and workload.namespace from the file"
        );
    }
    let any = match env.flag("IPV6_ENABLED")?.unwrap_or_else(has_ipv6) {
        true => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        false => IpAddr::from(Ipv4Addr::UNSPECIFIED),
    };
    let on = |port| SocketAddr::new(any, port);
    let endpoints = document.endpoints(Endpoints {
        admin: Some(
            (
                Ipv4Addr::LOCALHOST,
                proxy_config.proxy_admin_port.unwrap_or(15000),
            )
                .into(),
        ),
        metrics: Some(on(proxy_config.stats_port.unwrap_or(15020))),
        readiness: Some(on(15021)),
    });
    let roles = [
        (OUTBOUND_PORT, ListenerKind::Outbound),
        (PLAINTEXT_PORT, ListenerKind::CapturedPlaintext),
        (HBONE_PORT, ListenerKind::Hbone),
    ];
    let mut listeners = Vec::from(roles.map(|(port, kind)| Listener {
        address: on(port),
        kind,
    }));
    if env.flag("UNSTABLE_ENABLE_SOCKS5")? == Some(true) {
        listeners.push(Listener {
            address: (Ipv4Addr::LOCALHOST, SOCKS5_PORT).into(),
            kind: ListenerKind::Socks5,
        });
    }
    let dns = dns(env, mode, any.is_ipv6())?;
    if env.flag("ENABLE_PROXY")? == Some(false) {
        if dns.is_none() || document.gateway.is_some() {
            bail!(
                "ENABLE_PROXY=false leaves only DNS to serve; set ISTIO_META_DNS_CAPTURE=true, and run no gateway"
            );
        }
        listeners.clear();
    }

    let (workload, agent, own) = match mode {
        Mode::Dedicated => (Some(workload(env)?), None, endpoints),
        // The proxy's endpoints are in no pod's namespace.
        Mode::Shared => {
            let agent = env.text("INPOD_UDS")?.unwrap_or(AGENT_SOCKET);
            (None, Some(agent.into()), Endpoints::default())
        }
    };
    let own_pod = match endpoints
        .metrics
        .filter(|_| mode == Mode::Shared && !listeners.is_empty())
    {
        Some(metrics) => own_pod(env, on(HBONE_PORT), metrics)?,
        None => None,
    };
    Ok(TrafficSettings {
        // A gateway's callers come to it, so it captures nothing.
        listeners: match &document.gateway {
            Some(gateway) => gateway.value.listeners(Some(any)),
            None => listeners,
        },
        endpoints,
        mesh: mesh(env)?,
        workload,
        agent,
        dns,
        own_pod,
        inbound_ports: InboundPorts::All {
            admin: own.admin,
            status_ports: (own.metrics.iter().chain(&own.readiness))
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

fn dns(env: &Env, mode: Mode, has_ipv6: bool) -> Result<Option<Dns>> {
    let loopback = |port| {
        let both = [
            IpAddr::from(Ipv4Addr::LOCALHOST),
            Ipv6Addr::LOCALHOST.into(),
        ];
        let usable = both.into_iter().filter(|ip| has_ipv6 || ip.is_ipv4());
        Vec::from_iter(usable.map(|ip| SocketAddr::new(ip, port)))
    };
    let addresses = env.parse(
        "ISTIO_META_DNS_PROXY_ADDR",
        "IP:PORT or localhost:PORT",
        |text| match text.strip_prefix("localhost:") {
            Some(port) => port.parse().ok().map(loopback),
            None => text.parse().ok().map(|address| vec![address]),
        },
    )?;
    let dns = Dns {
        domain: env
            .text("CLUSTER_DOMAIN")?
            .unwrap_or("cluster.local")
            .to_owned(),
        addresses: addresses.unwrap_or_else(|| loopback(DNS_PORT)),
        has_ipv6,
        // ztunnel's spelling.
        preferred_namespace: env.text("PREFERED_SERVICE_NAMESPACE")?.map(str::to_owned),
    };
    let is_on = env.flag("ISTIO_META_DNS_CAPTURE")?;
    Ok(is_on.unwrap_or(mode == Mode::Shared).then_some(dns))
}

fn own_pod(env: &Env, hbone: SocketAddr, metrics: SocketAddr) -> Result<Option<OwnPod>> {
    let text = |name| anyhow::Ok(env.text(name)?.map(str::to_owned));
    let names = (
        text("POD_NAMESPACE")?,
        text("POD_NAME")?,
        text("SERVICE_ACCOUNT")?,
    );
    let (Some(namespace), Some(name), Some(service_account)) = names else {
        return Ok(None);
    };
    Ok(Some(OwnPod {
        info: WorkloadInfo {
            namespace,
            name,
            service_account,
        },
        uid: text("POD_UID")?,
        hbone,
        metrics,
    }))
}

fn mesh(env: &Env) -> Result<MeshSource> {
    let yaml = match (env.raw("LOCAL_XDS_PATH")?, env.raw("LOCAL_XDS")?) {
        (Some(path), None) => Some(LocalYaml::File(path.into())),
        (None, Some(text)) => Some(LocalYaml::Inline(text.to_owned())),
        (Some(_), Some(_)) => bail!("LOCAL_XDS_PATH and LOCAL_XDS are both set; unset one"),
        (None, None) => None,
    };
    match yaml {
        Some(_) if env.text("XDS_ADDRESS")?.is_some() => {
            bail!("XDS_ADDRESS and a local YAML are both set; set one of them empty")
        }
        Some(yaml) => Ok(MeshSource::Local(yaml)),
        None => istiod::xds(env)?
            .map(Box::new)
            .map(MeshSource::Xds)
            .context(
                "transparent capture needs the mesh's workloads; set XDS_ADDRESS to istiod, or \
             LOCAL_XDS_PATH to ztunnel's local YAML",
            ),
    }
}

fn workload(env: &Env) -> Result<WorkloadInfo> {
    const FORM: &str = "NAMESPACE/NAME/SERVICE-ACCOUNT";
    let parse = |text: &str| {
        let parts: Vec<_> = text.split('/').map(str::to_owned).collect();
        let [namespace, name, service_account] = parts.try_into().ok()?;
        Some(WorkloadInfo {
            namespace,
            name,
            service_account,
        })
    };
    env.parse("PROXY_WORKLOAD_INFO", FORM, parse)?
        .with_context(|| format!("PROXY_MODE=dedicated needs PROXY_WORKLOAD_INFO={FORM}"))
}

/// False on a kernel that was built or booted without IPv6.
fn has_ipv6() -> bool {
    Socket::new(Domain::IPV6, Type::STREAM, None).is_ok()
}
