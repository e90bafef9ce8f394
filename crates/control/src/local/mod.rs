//! ztunnel's local YAML, turned into the mesh's own types.

mod schema;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use culvert_identity::{InvalidSpiffeId, SpiffeId};
use culvert_mesh::{
    Balancing, EndpointSource, Family, GatewayAddress, Locality, MetadataFields, Registry, Scope,
    Service, ServiceName, Workload, WorkloadMetadata,
};
use culvert_yaml::{Diagnostics, File};
use serde_saphyr::Location;

use self::schema::{
    HealthPolicy, IpFamilies, Mode, NetworkMode, OnNetwork, Protocol, Status, Visibility,
};
use crate::{Policies, WorkloadInfo, state};

/// What the file says.
pub(crate) struct Mesh {
    pub(crate) registry: Registry,
    /// The workload that was asked for, if one was.
    pub(crate) local: Option<Arc<Workload>>,
    pub(crate) policies: Policies,
}

pub(crate) fn load(file: &File, info: Option<&WorkloadInfo>) -> Result<Mesh, Diagnostics> {
    let document: schema::Document = file.parse_yaml()?;
    let error = |at: Location, message: String| {
        file.error_at(at.line() as usize, at.column() as usize, message)
    };

    let (mut registry, mut local) = (Registry::default(), None);
    for (index, entry) in document.workloads.into_iter().enumerate() {
        let at = entry.referenced;
        let workload = workload(entry.value, index);
        let workload = Arc::new(workload.map_err(|invalid| error(at, invalid.to_string()))?);
        if registry.workload(&workload.uid).is_some() {
            return Err(error(
                at,
                format!(
                    "the uid {:?} is used twice; give each workload its own",
                    workload.uid
                ),
            ));
        }
        let id = &workload.identity;
        let is_local = info.is_some_and(|info| {
            workload.name == info.name
                && id.namespace() == info.namespace
                && id.service_account() == info.service_account
        });
        if is_local && local.replace(workload.clone()).is_some() {
            return Err(error(
                at,
                "a second workload matches PROXY_WORKLOAD_INFO; rename one".to_owned(),
            ));
        }
        registry.insert_workload(workload);
    }
    if let (Some(info), None) = (info, &local) {
        let WorkloadInfo {
            namespace,
            name,
            service_account,
        } = info;
        let message = format!(
            "no workload has the namespace {namespace:?}, the name {name:?} and the serviceAccount \
             {service_account:?}; add it, or correct PROXY_WORKLOAD_INFO"
        );
        return Err(file.error(message));
    }

    for entry in document.services {
        let (namespace, hostname) = (&entry.value.namespace, &entry.value.hostname);
        if registry.service(namespace, hostname).is_some() {
            let key = format!("{namespace}/{hostname}");
            return Err(error(
                entry.referenced,
                format!("the service {key:?} is listed twice; merge the entries"),
            ));
        }
        registry.insert_service(service(entry.value));
    }

    let mut policies = Policies::new();
    for entry in document.policies {
        let key = state::key(&entry.value);
        if policies.insert(key.clone(), entry.value.into()).is_some() {
            return Err(error(
                entry.referenced,
                format!("the policy {key:?} is listed twice; rename one"),
            ));
        }
    }
    Ok(Mesh {
        local,
        registry,
        policies,
    })
}

/// The trust domain and the service account get the defaults that they have over xDS.
fn workload(entry: schema::Workload, index: usize) -> Result<Workload, InvalidSpiffeId> {
    let given = |value: Option<String>| value.filter(|value| !value.is_empty());
    let identity = SpiffeId::new(
        given(entry.trust_domain)
            .as_deref()
            .unwrap_or("cluster.local"),
        &entry.namespace,
        given(entry.service_account).as_deref().unwrap_or("default"),
    )?;
    let locality = Locality {
        network: entry.network.unwrap_or_default(),
        cluster: entry.cluster_id.unwrap_or_default(),
        region: entry.locality.region,
        zone: entry.locality.zone,
        subzone: entry.locality.subzone,
        node: entry.node.unwrap_or_default(),
    };
    let metadata = WorkloadMetadata::new(MetadataFields {
        cluster: &locality.cluster,
        namespace: &entry.namespace,
        workload: &entry.workload_name.unwrap_or_default(),
        app: &entry.canonical_name.unwrap_or_default(),
        version: &entry.canonical_revision.unwrap_or_default(),
        region: &locality.region,
        zone: &locality.zone,
    });
    Ok(Workload {
        uid: given(entry.uid)
            .unwrap_or_else(|| format!("workloads[{index}]"))
            .into(),
        name: entry.name.unwrap_or_default(),
        identity,
        metadata,
        kind: entry.workload_type.unwrap_or_default(),
        addresses: entry
            .workload_ips
            .iter()
            .map(IpAddr::to_canonical)
            .collect(),
        hostname: given(entry.hostname),
        locality,
        hbone: entry.protocol == Some(Protocol::Hbone),
        native_tunnel: entry.native_tunnel == Some(true),
        host_network: entry.network_mode == Some(NetworkMode::HostNetwork),
        rejected: None,
        application_tunnel: (entry.application_tunnel).map(|it| culvert_mesh::ApplicationTunnel {
            is_proxy_protocol: it.protocol == Some(schema::ApplicationProtocol::Proxy),
            port: it.port.filter(|&port| port != 0),
        }),
        network_gateway: entry.network_gateway.map(gateway).map(Box::new),
        healthy: entry.status != Some(Status::Unhealthy),
        capacity: entry.capacity.unwrap_or(1),
        waypoint: entry.waypoint.map(gateway),
        services: entry
            .services
            .into_iter()
            .map(|(host, ports)| (host.0, ports.0))
            .collect(),
        policies: entry.authorization_policies,
    })
}

fn service(entry: schema::Service) -> Service {
    let balancer = entry.load_balancer.unwrap_or_default();
    let scopes = balancer
        .routing_preferences
        .into_iter()
        .map(scope)
        .collect();
    let is_private = entry.visibility == Some(Visibility::Namespace);
    let export_to = is_private.then(|| vec![entry.namespace.clone()]);
    Service {
        name: Arc::new(ServiceName {
            name: entry.name,
            namespace: entry.namespace,
            hostname: entry.hostname,
        }),
        vips: entry
            .vips
            .into_iter()
            .map(|OnNetwork(network, ip)| (network, ip.to_canonical()))
            .collect(),
        cidr_vips: entry
            .cidr_vips
            .into_iter()
            .map(|OnNetwork(network, range)| (network, range))
            .collect(),
        ports: entry.ports.0,
        // A ServiceEntry may list DNS names here too. No peer can prove those.
        subject_alt_names: entry
            .subject_alt_names
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect(),
        waypoint: entry.waypoint.map(gateway),
        weighted_waypoints: (entry.weighted_waypoints.into_iter())
            .map(|it| (gateway(it.destination), it.weight))
            .collect(),
        balancing: match balancer.mode {
            None | Some(Mode::Standard) => Balancing::Random,
            Some(Mode::Strict) => Balancing::Strict(scopes),
            Some(Mode::Failover) => Balancing::Failover(scopes),
            Some(Mode::Passthrough) => Balancing::Passthrough,
        },
        allow_unhealthy: balancer.health_policy == Some(HealthPolicy::AllowAll),
        family: match entry.ip_families {
            None | Some(IpFamilies::Dual) => None,
            Some(IpFamilies::IPv4) => Some(Family::V4),
            Some(IpFamilies::IPv6) => Some(Family::V6),
        },
        canonical: entry.canonical,
        export_to,
        aliases: Vec::new(),
        protocols: BTreeMap::new(),
        app_protocols: Box::default(),
        endpoints: EndpointSource::Workloads,
        egress_gateway: None,
        rejected: None,
    }
}

fn gateway(entry: schema::Gateway) -> GatewayAddress {
    GatewayAddress {
        target: entry.destination,
        port: entry.hbone_mtls_port,
    }
}

fn scope(entry: schema::Scope) -> Scope {
    match entry {
        schema::Scope::Region => Scope::Region,
        schema::Scope::Zone => Scope::Zone,
        schema::Scope::Subzone => Scope::Subzone,
        schema::Scope::Node => Scope::Node,
        schema::Scope::Cluster => Scope::Cluster,
        schema::Scope::Network => Scope::Network,
    }
}
