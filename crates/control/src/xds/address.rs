//! `istio.workload.Address`, turned into the mesh's own types.
//!
//! A resource with a bad field is kept, marked as rejected. Dropping it would make its addresses
//! unknown, and unknown addresses are dialled in plaintext and past any waypoint.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_istio_api::workload as wire;
use culvert_mesh::{
    AppProtocol, ApplicationTunnel, Balancing, EndpointSource, Family, GatewayAddress,
    GatewayTarget, Locality, MetadataFields, NamespacedHost, Ports, Scope, Service, ServiceName,
    Workload, WorkloadMetadata,
};

use super::field::{self, known};

/// Stands for a part of an identity. Kubernetes gives nothing this name, so no peer can prove it.
const NOBODY: &str = "-";

pub(super) enum Address {
    Workload(Workload),
    Service(Service),
}

impl Address {
    pub(super) fn rejected(&self) -> Option<&str> {
        match self {
            Self::Workload(workload) => workload.rejected.as_deref(),
            Self::Service(service) => service.rejected.as_deref(),
        }
    }

    /// Hashes the addresses and the services that lead to it.
    pub(super) fn hash_keys(&self, hasher: &impl BuildHasher) -> u64 {
        match self {
            Self::Workload(it) => {
                let services = Vec::from_iter(it.services.iter().map(|(service, _)| service));
                hasher.hash_one((&it.locality.network, &it.addresses, services))
            }
            Self::Service(it) => hasher.hash_one((&it.vips, &it.cidr_vips)),
        }
    }
}

/// An error means that there is nothing to keep.
pub(super) fn convert(name: &Arc<str>, message: wire::Address) -> Result<Address, String> {
    match message.kind {
        Some(wire::AddressKind::Workload(message)) => {
            Ok(Address::Workload(workload(name, *message)))
        }
        Some(wire::AddressKind::Service(message)) => {
            let (namespace, hostname) = (&message.namespace, &message.hostname);
            if name.split_once('/') != Some((namespace, hostname)) {
                return Err(format!("it calls itself {namespace}/{hostname}"));
            }
            Ok(Address::Service(service(*message)))
        }
        None => Err("it is neither a workload nor a service".to_owned()),
    }
}

/// The first thing found wrong with a resource.
#[derive(Default)]
struct Fault(Option<Box<str>>);

impl Fault {
    fn ok<T>(&mut self, result: Result<T, String>) -> Option<T> {
        result.map_err(|problem| self.note(problem)).ok()
    }

    fn note(&mut self, problem: String) {
        self.0.get_or_insert(problem.into());
    }
}

/// `uid` is the resource's name, since a removal goes by that.
fn workload(uid: &Arc<str>, message: wire::Workload) -> Workload {
    let wire::Workload {
        uid: _,
        name,
        namespace,
        addresses,
        network,
        tunnel_protocol,
        trust_domain,
        service_account,
        waypoint,
        node,
        canonical_name,
        canonical_revision,
        workload_type,
        workload_name,
        native_tunnel,
        authorization_policies,
        status,
        cluster_id,
        network_gateway,
        hostname,
        services,
        application_tunnel,
        locality,
        network_mode,
        capacity,
    } = message;
    let mut fault = Fault::default();
    let hbone = match fault.ok(known("tunnel_protocol", tunnel_protocol)) {
        Some(wire::TunnelProtocol::None) | None => false,
        Some(wire::TunnelProtocol::Hbone) => true,
        Some(wire::TunnelProtocol::LegacyIstioMtls) => {
            fault.note("it takes a sidecar's mTLS (LEGACY_ISTIO_MTLS), not HBONE".to_owned());
            false
        }
    };
    let identity = SpiffeId::new(
        or(&trust_domain, "cluster.local"),
        // The gateway of another network may have no namespace.
        or(&namespace, NOBODY),
        or(&service_account, "default"),
    );
    let identity = fault
        .ok(identity.map_err(|invalid| invalid.to_string()))
        .unwrap_or_else(|| SpiffeId::new(NOBODY, NOBODY, NOBODY).expect("a constant"));
    let wire::Locality {
        region,
        zone,
        subzone,
    } = locality.unwrap_or_default();
    let locality = Locality {
        network,
        cluster: or(&cluster_id, "Kubernetes").to_owned(),
        region,
        zone,
        subzone,
        node,
    };
    let metadata = WorkloadMetadata::new(MetadataFields {
        cluster: &locality.cluster,
        namespace: &namespace,
        workload: &workload_name,
        app: &canonical_name,
        version: &canonical_revision,
        region: &locality.region,
        zone: &locality.zone,
    });
    let kind = match wire::WorkloadType::try_from(workload_type) {
        Ok(wire::WorkloadType::Deployment) | Err(_) => "deployment",
        Ok(wire::WorkloadType::Cronjob) => "cronjob",
        Ok(wire::WorkloadType::Pod) => "pod",
        Ok(wire::WorkloadType::Job) => "job",
    };
    let mut memberships = Vec::with_capacity(services.len());
    let services = services.iter();
    memberships.extend(services.filter_map(|(key, list)| fault.ok(membership(key, list))));
    let mut ips = Vec::with_capacity(addresses.len());
    ips.extend(addresses.iter().filter_map(|ip| fault.ok(field::ip(ip))));
    Workload {
        uid: uid.clone(),
        name,
        identity,
        metadata,
        kind: kind.to_owned(),
        addresses: ips,
        hostname: Some(hostname).filter(|hostname| !hostname.is_empty()),
        locality,
        host_network: fault.ok(known("network_mode", network_mode))
            == Some(wire::NetworkMode::HostNetwork),
        native_tunnel,
        application_tunnel: application_tunnel.and_then(|it| fault.ok(tunnel(it))),
        network_gateway: network_gateway.and_then(|it| fault.ok(gateway(it)).map(Box::new)),
        healthy: fault.ok(known("status", status)) == Some(wire::WorkloadStatus::Healthy),
        capacity: capacity.unwrap_or(1),
        waypoint: waypoint.and_then(|waypoint| fault.ok(gateway(waypoint))),
        services: memberships,
        policies: authorization_policies,
        // An entry for another workload may point at its address, and must not get plaintext either.
        hbone: hbone || fault.0.is_some(),
        rejected: fault.0,
    }
}

fn tunnel(message: wire::ApplicationTunnel) -> Result<ApplicationTunnel, String> {
    let protocol: wire::ApplicationProtocol = known("application_tunnel", message.protocol)?;
    Ok(ApplicationTunnel {
        is_proxy_protocol: protocol == wire::ApplicationProtocol::Proxy,
        port: Some(field::port(message.port)?).filter(|&port| port != 0),
    })
}

fn membership(key: &str, list: &wire::PortList) -> Result<(NamespacedHost, Ports), String> {
    let (namespace, hostname) = key
        .split_once('/')
        .ok_or_else(|| format!("the service {key:?} is not NAMESPACE/HOSTNAME"))?;
    let host = NamespacedHost {
        namespace: namespace.to_owned(),
        hostname: hostname.to_owned(),
    };
    Ok((host, list.ports.iter().map(port).collect::<Result<_, _>>()?))
}

fn service(message: wire::Service) -> Service {
    let wire::Service {
        name,
        namespace,
        hostname,
        addresses,
        ports: port_list,
        subject_alt_names,
        waypoint,
        load_balancing,
        ip_families,
        canonical,
        weighted_waypoints,
        visibility,
    } = message;
    let mut fault = Fault::default();
    let (mut vips, mut cidr_vips) = (Vec::new(), Vec::new());
    for vip in addresses {
        match vip.length {
            None => vips.extend(
                fault
                    .ok(field::ip(&vip.address))
                    .map(|ip| (vip.network, ip)),
            ),
            Some(length) => match fault.ok(field::range(&vip.address, length).map(field::unmapped))
            {
                Some(one) if one.prefix_len() == one.max_prefix_len() => {
                    vips.push((vip.network, one.addr()));
                }
                range => cidr_vips.extend(range.map(|range| (vip.network, range))),
            },
        }
    }
    let balancer = load_balancing.unwrap_or_default();
    // Istio defines an unknown visibility as public.
    let is_private = visibility == i32::from(wire::Visibility::Namespace);
    let export_to = is_private.then(|| vec![namespace.clone()]);
    Service {
        name: Arc::new(ServiceName {
            name,
            namespace,
            hostname,
        }),
        vips,
        cidr_vips,
        // The ports that can be read are those that a rejected entry closes.
        ports: port_list
            .iter()
            .filter_map(|it| fault.ok(port(it)))
            .collect(),
        // A ServiceEntry may list DNS names here too. No peer can prove those.
        subject_alt_names: subject_alt_names
            .iter()
            .flat_map(|name| name.parse())
            .collect(),
        waypoint: waypoint.and_then(|waypoint| fault.ok(gateway(waypoint))),
        weighted_waypoints: (weighted_waypoints.into_iter())
            .filter_map(|it| fault.ok(weighted(it)))
            .collect(),
        balancing: fault.ok(balancing(&balancer)).unwrap_or(Balancing::Random),
        allow_unhealthy: fault.ok(known("health_policy", balancer.health_policy))
            == Some(wire::HealthPolicy::AllowAll),
        family: match fault.ok(known("ip_families", ip_families)) {
            Some(wire::IpFamilies::Ipv4Only) => Some(Family::V4),
            Some(wire::IpFamilies::Ipv6Only) => Some(Family::V6),
            Some(wire::IpFamilies::Automatic | wire::IpFamilies::Dual) | None => None,
        },
        canonical,
        export_to,
        aliases: Vec::new(),
        protocols: BTreeMap::new(),
        app_protocols: port_list.iter().filter_map(app_protocol).collect(),
        endpoints: EndpointSource::Workloads,
        egress_gateway: None,
        rejected: fault.0,
    }
}

fn balancing(message: &wire::LoadBalancing) -> Result<Balancing, String> {
    let scope = |&number: &i32| match known("routing_preference", number)? {
        wire::Scope::Region => Ok(Scope::Region),
        wire::Scope::Zone => Ok(Scope::Zone),
        wire::Scope::Subzone => Ok(Scope::Subzone),
        wire::Scope::Node => Ok(Scope::Node),
        wire::Scope::Cluster => Ok(Scope::Cluster),
        wire::Scope::Network => Ok(Scope::Network),
        wire::Scope::Unspecified => Err("a routing_preference is unspecified".to_owned()),
    };
    let scopes = message.routing_preference.iter().map(scope);
    let scopes = scopes.collect::<Result<_, _>>()?;
    Ok(match known("mode", message.mode)? {
        wire::Mode::Unspecified => Balancing::Random,
        wire::Mode::Strict => Balancing::Strict(scopes),
        wire::Mode::Failover => Balancing::Failover(scopes),
        wire::Mode::Passthrough => Balancing::Passthrough,
    })
}

fn gateway(message: wire::GatewayAddress) -> Result<GatewayAddress, String> {
    let target = match message
        .destination
        .ok_or("its waypoint or gateway has no address")?
    {
        wire::Destination::Address(at) => {
            GatewayTarget::Address(at.network, field::ip(&at.address)?)
        }
        wire::Destination::Hostname(host) => GatewayTarget::Host(NamespacedHost {
            namespace: host.namespace,
            hostname: host.hostname,
        }),
    };
    Ok(GatewayAddress {
        target,
        port: field::port(message.hbone_mtls_port)?,
    })
}

fn weighted(message: wire::WeightedWaypoint) -> Result<(GatewayAddress, u32), String> {
    let waypoint = gateway(message.destination.unwrap_or_default())?;
    Ok((waypoint, message.weight))
}

fn port(message: &wire::Port) -> Result<(u16, u16), String> {
    Ok((
        field::port(message.service_port)?,
        field::port(message.target_port)?,
    ))
}

/// A protocol that we do not know counts as undeclared.
fn app_protocol(message: &wire::Port) -> Option<(u16, AppProtocol)> {
    let protocol = match message.app_protocol() {
        wire::AppProtocol::Unknown => return None,
        wire::AppProtocol::Http11 => AppProtocol::Http1,
        wire::AppProtocol::Http2 | wire::AppProtocol::Grpc => AppProtocol::Http2,
        wire::AppProtocol::Tcp | wire::AppProtocol::Tls => AppProtocol::Tcp,
    };
    Some((message.service_port.try_into().ok()?, protocol))
}

fn or<'a>(value: &'a str, default: &'a str) -> &'a str {
    if value.is_empty() { default } else { value }
}
