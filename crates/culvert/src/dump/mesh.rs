//! Workloads, services and policies, under the names that ztunnel gives their fields.

use culvert_mesh::{Balancing, Family, GatewayAddress, Registry, Service, Workload};
use culvert_policy::ztunnel::Policy;
use serde_json::{Map, Value, json};

use super::json::present;

pub(super) fn workload(workload: &Workload) -> Value {
    let (id, locality, labels) = (
        &workload.identity,
        &workload.locality,
        workload.metadata.fields(),
    );
    let services = workload.services.iter();
    let services = services.map(|(key, _)| format!("{}/{}", key.namespace, key.hostname));
    present(json!({
        "uid": workload.uid,
        "name": workload.name,
        "namespace": id.namespace(),
        "serviceAccount": id.service_account(),
        "trustDomain": id.trust_domain(),
        "workloadIps": workload.addresses,
        "hostname": workload.hostname,
        "protocol": if workload.hbone { "HBONE" } else { "TCP" },
        "networkMode": if workload.host_network { "HostNetwork" } else { "Standard" },
        "status": status(workload),
        "capacity": workload.capacity,
        "waypoint": workload.waypoint.as_ref().map(gateway),
        "networkGateway": workload.network_gateway.as_deref().map(gateway),
        "applicationTunnel": workload.application_tunnel.map(|it| {
            json!({"protocol": if it.is_proxy_protocol { "PROXY" } else { "NONE" }, "port": it.port})
        }),
        "services": Vec::from_iter(services),
        "authorizationPolicies": workload.policies,
        "workloadName": labels.workload,
        "workloadType": workload.kind,
        "canonicalName": labels.app,
        "canonicalRevision": labels.version,
        "clusterId": locality.cluster,
        "network": locality.network,
        "node": locality.node,
        "locality": {"region": locality.region, "zone": locality.zone, "subzone": locality.subzone},
        "rejected": workload.rejected,
    }))
}

pub(super) fn service(service: &Service, registry: &Registry) -> Value {
    let name = &service.name;
    let endpoints = registry.endpoints(service).map(|(workload, ports)| {
        let uid = &workload.uid;
        let endpoint = json!({"workloadUid": uid, "port": ports, "status": status(workload)});
        (uid.to_string(), endpoint)
    });
    let vips = service.vips.iter();
    let ranges = service.cidr_vips.iter();
    let weighted = (service.weighted_waypoints.iter())
        .map(|(waypoint, weight)| json!({"destination": gateway(waypoint), "weight": weight}));
    let (mode, scopes) = match &service.balancing {
        Balancing::Random => ("Standard", &[][..]),
        Balancing::Strict(scopes) => ("Strict", &scopes[..]),
        Balancing::Failover(scopes) => ("Failover", &scopes[..]),
        Balancing::Passthrough => ("Passthrough", &[][..]),
    };
    present(json!({
        "name": name.name,
        "namespace": name.namespace,
        "hostname": name.hostname,
        "vips": Vec::from_iter(vips.map(|(network, ip)| format!("{network}/{ip}"))),
        "cidrVips": Vec::from_iter(ranges.map(|(network, range)| format!("{network}/{range}"))),
        "ports": service.ports,
        "endpoints": Map::from_iter(endpoints),
        "subjectAltNames": Vec::from_iter(service.subject_alt_names.iter().map(|id| id.as_str())),
        "waypoint": service.waypoint.as_ref().map(gateway),
        "weightedWaypoints": Some(Vec::from_iter(weighted)).filter(|all| !all.is_empty()),
        "loadBalancer": {
            "mode": mode,
            "routingPreferences": Vec::from_iter(scopes.iter().map(|scope| format!("{scope:?}"))),
            "healthPolicy": if service.allow_unhealthy { "AllowAll" } else { "OnlyHealthy" },
        },
        "ipFamilies": service.family.map(|family| match family {
            Family::V4 => "IPv4",
            Family::V6 => "IPv6",
        }),
        "canonical": service.canonical,
        "visibility": if service.export_to.is_some() { "Namespace" } else { "Public" },
        "rejected": service.rejected,
    }))
}

pub(super) fn policy(policy: &Policy) -> Value {
    fn items(list: &mut Value) -> impl Iterator<Item = &mut Value> {
        list.as_array_mut().into_iter().flatten()
    }

    let mut described = json!(policy);
    let matches = items(&mut described["rules"])
        .flat_map(items)
        .flat_map(items);
    for conditions in matches.filter_map(Value::as_object_mut) {
        conditions.retain(|_, values| *values != json!([]));
    }
    described
}

fn status(workload: &Workload) -> &'static str {
    if workload.healthy && workload.rejected.is_none() {
        "Healthy"
    } else {
        "Unhealthy"
    }
}

fn gateway(gateway: &GatewayAddress) -> Value {
    json!({"destination": gateway.target.to_string(), "hboneMtlsPort": gateway.port})
}
