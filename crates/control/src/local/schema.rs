//! The shape of ztunnel's local YAML.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use culvert_mesh::{GatewayTarget, NamespacedHost};
use culvert_policy::ztunnel::Policy;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Document {
    #[serde(default)]
    pub(super) workloads: Vec<Spanned<Workload>>,
    #[serde(default)]
    pub(super) services: Vec<Spanned<Service>>,
    #[serde(default)]
    pub(super) policies: Vec<Spanned<Policy>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Workload {
    pub(super) workload_ips: Vec<IpAddr>,
    pub(super) namespace: String,
    #[serde(default)]
    pub(super) services: BTreeMap<Host, Ports>,
    pub(super) uid: Option<String>,
    pub(super) name: Option<String>,
    pub(super) service_account: Option<String>,
    pub(super) trust_domain: Option<String>,
    pub(super) protocol: Option<Protocol>,
    pub(super) node: Option<String>,
    pub(super) network: Option<String>,
    pub(super) hostname: Option<String>,
    pub(super) cluster_id: Option<String>,
    pub(super) status: Option<Status>,
    pub(super) capacity: Option<u32>,
    #[serde(default)]
    pub(super) locality: Locality,
    pub(super) network_mode: Option<NetworkMode>,
    #[serde(default)]
    pub(super) authorization_policies: Vec<String>,
    pub(super) waypoint: Option<Gateway>,
    pub(super) application_tunnel: Option<ApplicationTunnel>,
    pub(super) workload_name: Option<String>,
    pub(super) workload_type: Option<String>,
    pub(super) canonical_name: Option<String>,
    pub(super) canonical_revision: Option<String>,
    pub(super) network_gateway: Option<Gateway>,
    pub(super) native_tunnel: Option<bool>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum Protocol {
    Tcp,
    Hbone,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum Status {
    Healthy,
    Unhealthy,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum NetworkMode {
    Standard,
    HostNetwork,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Locality {
    pub(super) region: String,
    pub(super) zone: String,
    pub(super) subzone: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Service {
    pub(super) name: String,
    pub(super) namespace: String,
    pub(super) hostname: String,
    pub(super) vips: Vec<OnNetwork<IpAddr>>,
    pub(super) ports: Ports,
    #[serde(default)]
    pub(super) cidr_vips: Vec<OnNetwork<ipnet::IpNet>>,
    #[serde(default)]
    pub(super) subject_alt_names: Vec<String>,
    pub(super) waypoint: Option<Gateway>,
    #[serde(default)]
    pub(super) weighted_waypoints: Vec<WeightedWaypoint>,
    pub(super) load_balancer: Option<LoadBalancer>,
    pub(super) ip_families: Option<IpFamilies>,
    #[serde(default)]
    pub(super) canonical: bool,
    pub(super) visibility: Option<Visibility>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct LoadBalancer {
    pub(super) routing_preferences: Vec<Scope>,
    pub(super) mode: Option<Mode>,
    pub(super) health_policy: Option<HealthPolicy>,
}

#[derive(Deserialize)]
pub(super) enum Scope {
    Region,
    Zone,
    Subzone,
    Node,
    Cluster,
    Network,
}

#[derive(Deserialize)]
pub(super) enum Mode {
    Standard,
    Strict,
    Failover,
    Passthrough,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum HealthPolicy {
    OnlyHealthy,
    AllowAll,
}

#[derive(Deserialize)]
pub(super) enum IpFamilies {
    IPv4,
    IPv6,
    Dual,
}

#[derive(Deserialize, PartialEq)]
pub(super) enum Visibility {
    Public,
    Namespace,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Gateway {
    #[serde(deserialize_with = "gateway_target")]
    pub(super) destination: GatewayTarget,
    pub(super) hbone_mtls_port: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ApplicationTunnel {
    pub(super) protocol: Option<ApplicationProtocol>,
    pub(super) port: Option<u16>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum ApplicationProtocol {
    None,
    Proxy,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WeightedWaypoint {
    pub(super) destination: Gateway,
    pub(super) weight: u32,
}

fn gateway_target<'de, D: Deserializer<'de>>(deserializer: D) -> Result<GatewayTarget, D::Error> {
    let (first, second) = pair(deserializer, "NETWORK/IP or NAMESPACE/HOSTNAME")?;
    Ok(match second.parse::<IpAddr>() {
        Ok(ip) => GatewayTarget::Address(first, ip.to_canonical()),
        Err(_) => GatewayTarget::Host(NamespacedHost {
            namespace: first,
            hostname: second,
        }),
    })
}

/// Service ports and their targets. The numbers may be quoted, as JSON's keys must be.
pub(super) struct Ports(pub(super) culvert_mesh::Ports);

impl<'de> Deserialize<'de> for Ports {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let port = |text: &str| {
            text.parse().map_err(|_| {
                D::Error::custom(format!("{text:?} is not a port; give a number up to 65535"))
            })
        };
        let written = BTreeMap::<String, String>::deserialize(deserializer)?;
        let ports = written
            .iter()
            .map(|(service, target)| Ok((port(service)?, port(target)?)));
        ports.collect::<Result<_, _>>().map(Self)
    }
}

/// `namespace/hostname`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Host(pub(super) NamespacedHost);

impl<'de> Deserialize<'de> for Host {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (namespace, hostname) = pair(deserializer, "NAMESPACE/HOSTNAME")?;
        Ok(Self(NamespacedHost {
            namespace,
            hostname,
        }))
    }
}

/// `network/address`.
pub(super) struct OnNetwork<T>(pub(super) String, pub(super) T);

impl<'de, T: FromStr> Deserialize<'de> for OnNetwork<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const FORM: &str = "NETWORK/ADDRESS, or /ADDRESS on the default network";
        let (network, address) = pair(deserializer, FORM)?;
        match address.parse() {
            Ok(address) => Ok(Self(network, address)),
            Err(_) => Err(D::Error::custom(format!(
                "{address:?} is not an address; write {FORM}"
            ))),
        }
    }
}

fn pair<'de, D: Deserializer<'de>>(
    deserializer: D,
    form: &str,
) -> Result<(String, String), D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.split_once('/') {
        Some((first, second)) if !second.is_empty() => Ok((first.to_owned(), second.to_owned())),
        _ => Err(D::Error::custom(format!(
            "{text:?} must be written as {form}"
        ))),
    }
}
