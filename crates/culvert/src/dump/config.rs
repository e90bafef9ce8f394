//! The settings in force, under ztunnel's names. Tokens and headers for istiod are left out.

use culvert_control::{CertificateSource, MeshSource};
use culvert_identity::{IS_FIPS, TlsSettings};
use serde_json::{Value, json};

use super::json::present;
use crate::config::Plan;

pub(crate) fn config(plan: &Plan) -> Value {
    let listener = |name| {
        Some(
            plan.listeners
                .iter()
                .find(|it| it.kind.name() == name)?
                .address,
        )
    };
    let (sources, proxy) = (&plan.sources, plan.proxy_config());
    present(json!({
        "proxyMode": if plan.agent.is_some() { "Shared" } else { "Dedicated" },
        "proxy": !plan.listeners.is_empty(),
        "dnsProxy": plan.dns.is_some(),
        "clusterDomain": plan.dns.as_ref().map(|it| &it.domain),
        "localNode": sources.node,
        "xdsAddress": match &sources.mesh {
            MeshSource::Xds(xds) => Some(xds.endpoint.address.to_string()),
            _ => None,
        },
        "caAddress": match &sources.certificates {
            CertificateSource::Ca(ca) => Some(ca.endpoint.address.to_string()),
            CertificateSource::Folder(_) => None,
        },
        "crlPath": sources.revocations.as_ref().map(|it| it.display().to_string()),
        "inboundAddr": listener("inbound"),
        "inboundPlaintextAddr": listener("plaintext"),
        "outboundAddr": listener("outbound"),
        "socks5Addr": listener("socks5"),
        "adminAddr": plan.endpoints.admin,
        "statsAddr": plan.endpoints.metrics,
        "readinessAddr": plan.endpoints.readiness,
        "numWorkerThreads": plan.workers,
        "windowSize": proxy.tunnels.stream_window,
        "connectionWindowSize": proxy.tunnels.connection_window,
        "frameSize": proxy.tunnels.max_frame_size,
        "poolMaxStreamsPerConn": proxy.tunnels.max_outbound_streams,
        "packetMark": plan.sockets.mark,
        "localhostAppTunnel": plan.localhost_app_tunnel,
        "tls12Enabled": plan.tls == TlsSettings::WithTls12,
        "postQuantum": plan.tls == TlsSettings::PostQuantum,
        "fips": IS_FIPS,
    }))
}
