//! Reads a `ServiceEntry`.

use std::net::IpAddr;
use std::sync::Arc;

use culvert_policy::{Metadata, OtherKind};
use culvert_yaml::{Node, Reader, quoted};
use ipnet::IpNet;

use super::ServiceEntry;
use crate::egress::{Endpoint, Host, dns_name};
use crate::{Balancing, EndpointSource, Protocol, Service, ServiceName};

const GROUP: &str = "networking.istio.io";
const KIND: &str = "ServiceEntry";
const OTHER_KINDS: [&str; 8] = [
    "DestinationRule",
    "EnvoyFilter",
    "Gateway",
    "ProxyConfig",
    "Sidecar",
    "VirtualService",
    "WorkloadEntry",
    "WorkloadGroup",
];
const GATEWAY_LABEL: &str = "istio.io/use-waypoint";
const FIELDS: [&str; 9] = [
    "hosts",
    "addresses",
    "ports",
    "location",
    "resolution",
    "endpoints",
    "exportTo",
    "subjectAltNames",
    "workloadSelector",
];
const ENDPOINT_FIELDS: [&str; 7] = [
    "address",
    "ports",
    "weight",
    "labels",
    "locality",
    "network",
    "serviceAccount",
];

#[derive(Clone, Copy, PartialEq)]
enum Resolution {
    None,
    Static,
    Dns,
}

const RESOLUTIONS: [(&str, Resolution); 5] = [
    ("NONE", Resolution::None),
    ("STATIC", Resolution::Static),
    ("DNS", Resolution::Dns),
    ("DNS_ROUND_ROBIN", Resolution::Dns),
    ("DYNAMIC_DNS", Resolution::Dns),
];
const OPAQUE_PROTOCOLS: [&str; 8] = [
    "", "TCP", "HTTP2", "GRPC", "GRPC-WEB", "MONGO", "MYSQL", "REDIS",
];

/// One of `spec.ports`.
struct Port {
    number: u16,
    target: u16,
    protocol: Protocol,
    endpoints: Vec<Endpoint>,
}

impl OtherKind for ServiceEntry {
    const NAME: Option<&'static str> = Some(KIND);

    /// Skipping a misspelt entry would send its traffic round its gateway and its policies.
    fn is_meant(api_version: &str, kind: &str) -> bool {
        match api_version.split('/').next().unwrap_or_default() {
            GROUP => !OTHER_KINDS.contains(&kind),
            group => {
                kind.eq_ignore_ascii_case(KIND) && (group.contains("istio") || !group.contains('.'))
            }
        }
    }

    fn read(
        reader: &mut Reader<'_>,
        resource: &Node<'_>,
        spec: &Node<'_>,
        metadata: &Metadata,
    ) -> Option<Self> {
        Some(Self {
            service: Arc::new(service(reader, resource, spec, metadata)?),
            file: metadata.file.clone(),
            line: metadata.line,
        })
    }
}

/// `None` for an entry that is not about an external host, or that has errors.
fn service(
    reader: &mut Reader<'_>,
    resource: &Node<'_>,
    spec: &Node<'_>,
    metadata: &Metadata,
) -> Option<Service> {
    reader.choice(resource, "kind", &[(KIND, ())])?;
    let errors = reader.diagnostics.errors();
    let api = resource.get("apiVersion")?;
    if api.text()?.split('/').next() != Some(GROUP) {
        let message = format!("{} has no kind {KIND}", quoted(api.text()?));
        reader.error(api, message, format!("did you mean `{GROUP}/v1`?"));
    }
    reader.fields(spec, "`spec`", &FIELDS);
    let is_internal = reader.choice(
        spec,
        "location",
        &[("MESH_EXTERNAL", false), ("MESH_INTERNAL", true)],
    );
    if is_internal == Some(true) || spec.get("workloadSelector").is_some() {
        let message = "this ServiceEntry is for workloads of the mesh, and is ignored";
        reader.warn(
            resource,
            message,
            "list them in the local YAML, or leave the entry to istiod",
        );
        return None;
    }

    let hosts = hosts(reader, spec);
    let addresses = addresses(reader, spec);
    let endpoints = reader.list(spec, "endpoints");
    let resolution = reader
        .choice(spec, "resolution", &RESOLUTIONS)
        .unwrap_or(Resolution::None);
    match (resolution, endpoints.first()) {
        (Resolution::None, Some(first)) => reader.error(
            first,
            "`resolution: NONE` takes no endpoints",
            "write `resolution: STATIC` or `DNS`",
        ),
        (Resolution::Static, None) => reader.error(
            spec,
            "`resolution: STATIC` needs endpoints",
            "list their addresses under `endpoints`",
        ),
        _ => {}
    }
    let resolves_hosts = resolution == Resolution::Dns && endpoints.is_empty();

    let mut ports = ports(reader, spec);
    for node in endpoints {
        endpoint(reader, node, resolution, &mut ports);
    }
    if ports.iter().any(|(_, port)| port.protocol == Protocol::Tcp) {
        let has_wildcard = hosts.iter().any(|host| host.starts_with('*'));
        let help =
            "give every port the protocol TLS, HTTPS or HTTP, or write an entry for each host";
        if resolves_hosts && (has_wildcard || (hosts.len() > 1 && !addresses.is_empty())) {
            let message =
                "with a wildcard or several hosts, each connection must name the one to resolve";
            reader.error(spec, message, help);
        } else if has_wildcard && addresses.is_empty() {
            let message = "plain TCP names no host, so the wildcard matches no connection";
            reader.warn(spec, message, format!("list its `addresses`, {help}"));
        }
    }

    let gateway = gateway(reader, resource);
    let export_to = reader.words(spec, "exportTo");
    let is_public = export_to.is_empty() || export_to.iter().any(|(name, _)| *name == "*");
    let export_to = export_to.iter().map(|&(name, _)| match name {
        "." => metadata.namespace.clone(),
        other => other.to_owned(),
    });
    if reader.diagnostics.errors() != errors {
        return None;
    }

    let mut hosts = hosts.into_iter();
    let mut service = Service::new(ServiceName {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        hostname: hosts.next()?,
    });
    service.aliases = hosts.collect();
    for range in addresses {
        match range.prefix_len() == range.max_prefix_len() {
            true => service.vips.push((String::new(), range.addr())),
            false => service.cidr_vips.push((String::new(), range)),
        }
    }
    for (_, port) in &ports {
        service.ports.insert(port.number, port.target);
        service.protocols.insert(port.number, port.protocol);
    }
    if resolution == Resolution::None {
        service.balancing = Balancing::Passthrough;
    } else if resolves_hosts {
        service.endpoints = EndpointSource::Dns;
    } else {
        let by_port = ports.into_iter().map(|(_, it)| (it.number, it.endpoints));
        service.endpoints = EndpointSource::Listed(by_port.collect());
    }
    service.egress_gateway = gateway
        .filter(|name| !["", "none"].contains(name))
        .map(str::to_owned);
    service.export_to = (!is_public).then(|| export_to.collect());
    Some(service)
}

fn gateway<'n>(reader: &mut Reader<'_>, resource: &'n Node<'_>) -> Option<&'n str> {
    let labels = resource.get("metadata")?.get("labels")?;
    for (name, key, _) in reader.entries(labels, "`labels`") {
        let distance = || strsim::damerau_levenshtein(&name.to_ascii_lowercase(), GATEWAY_LABEL);
        if name != GATEWAY_LABEL && name.len() < 32 && distance() <= 2 {
            let message = format!("{} names no gateway", quoted(name));
            reader.error(key, message, format!("did you mean `{GATEWAY_LABEL}`?"));
        }
    }
    reader.optional(labels, GATEWAY_LABEL)
}

fn hosts(reader: &mut Reader<'_>, spec: &Node<'_>) -> Vec<String> {
    let written = reader.words(spec, "hosts");
    if written.is_empty() {
        reader.error(
            spec,
            "a ServiceEntry needs a host",
            "add `hosts: [db.example.com]`",
        );
    }
    let host = |(text, node): (&str, &Node<'_>)| {
        let host = match text.strip_prefix("*.") {
            Some(suffix) => dns_name(suffix).map(|suffix| format!("*.{suffix}")),
            None => dns_name(text),
        };
        if host.is_none() {
            let help = "write a DNS name with no port, which may start with `*.`; an IP belongs in `addresses`";
            reader.error(node, format!("{} is not a host", quoted(text)), help);
        }
        host
    };
    written.into_iter().filter_map(host).collect()
}

fn addresses(reader: &mut Reader<'_>, spec: &Node<'_>) -> Vec<IpNet> {
    let written = reader.words(spec, "addresses");
    let address = |(text, node): (&str, &Node<'_>)| {
        let single = text
            .parse::<IpAddr>()
            .map(|ip| IpNet::from(ip.to_canonical()));
        let range = single.or_else(|_| text.parse()).ok();
        if range.is_none() {
            let help = "write it like 192.0.2.1 or 192.0.2.0/24";
            reader.error(
                node,
                format!("{} is not an address or a range", quoted(text)),
                help,
            );
        }
        range.map(|range| range.trunc())
    };
    written.into_iter().filter_map(address).collect()
}

/// Each with its name, by which endpoints refer to it.
fn ports<'n>(reader: &mut Reader<'_>, spec: &'n Node<'_>) -> Vec<(&'n str, Port)> {
    let (written, mut ports) = (reader.list(spec, "ports"), Vec::<(&str, Port)>::new());
    if written.is_empty() {
        reader.error(
            spec,
            "a ServiceEntry needs a port",
            "add `ports: [{number: 443, name: tls, protocol: TLS}]`",
        );
    }
    for node in written {
        if !reader.fields(
            node,
            "a port",
            &["number", "name", "protocol", "targetPort"],
        ) {
            continue;
        }
        let name = reader.optional(node, "name").unwrap_or_default();
        let protocol = reader.optional(node, "protocol").unwrap_or_default();
        let protocol = match &*protocol.to_ascii_uppercase() {
            "TLS" | "HTTPS" => Protocol::Tls,
            "HTTP" => Protocol::Http,
            other if OPAQUE_PROTOCOLS.contains(&other) => Protocol::Tcp,
            // UDP is not captured.
            "UDP" => continue,
            _ => {
                let help = "write TLS, HTTPS, HTTP or TCP";
                reader.error(node, format!("unknown protocol {}", quoted(protocol)), help);
                Protocol::Tcp
            }
        };
        let Some(number) = number(reader, node.get("number").unwrap_or(node)) else {
            continue;
        };
        if ports.iter().any(|(_, port)| port.number == number) {
            reader.error(node, format!("port {number} is given twice"), "remove one");
        }
        let target = node
            .get("targetPort")
            .filter(|node| node.text() != Some("0"));
        let target = target
            .and_then(|node| self::number(reader, node))
            .unwrap_or(number);
        ports.push((
            name,
            Port {
                number,
                target,
                protocol,
                endpoints: Vec::new(),
            },
        ));
    }
    ports
}

fn endpoint(
    reader: &mut Reader<'_>,
    node: &Node<'_>,
    resolution: Resolution,
    ports: &mut [(&str, Port)],
) {
    reader.fields(node, "an endpoint", &ENDPOINT_FIELDS);
    let Some(text) = reader.required(node, "address") else {
        return;
    };
    let host = match Host::parse(text) {
        Some(Host::Name(_)) if resolution == Resolution::Static => {
            return reader.error(
                node,
                "`resolution: STATIC` takes only IP addresses",
                "write `resolution: DNS`",
            );
        }
        Some(host) => host,
        None => {
            return reader.error(
                node,
                format!("{} is not an address or a DNS name", quoted(text)),
                "leave any port to `ports`",
            );
        }
    };
    let weight = node
        .get("weight")
        .map(|node| node.text().and_then(|text| text.parse::<u32>().ok()));
    if weight == Some(None) {
        reader.error(
            node,
            "a weight must be a whole number",
            "correct or remove it",
        );
    }

    let own = node
        .get("ports")
        .map(|all| reader.entries(all, "`ports`"))
        .unwrap_or_default();
    for (name, key, _) in &own {
        if ports.iter().all(|(declared, _)| declared != name) {
            reader.error(
                key,
                format!("no port is named {}", quoted(name)),
                "use a name from `spec.ports`",
            );
        }
    }
    for (name, port) in ports {
        let own = own.iter().find(|(own, ..)| own == name);
        port.endpoints.push(Endpoint {
            host: host.clone(),
            port: own
                .and_then(|(.., node)| number(reader, node))
                .unwrap_or(port.target),
            weight: weight.flatten().unwrap_or(1).max(1),
        });
    }
}

fn number(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<u16> {
    let number = node.text().and_then(|text| text.parse().ok());
    let number = number.filter(|&number| number != 0);
    if number.is_none() {
        reader.error(
            node,
            "a port needs a `number` from 1 to 65535",
            "correct it",
        );
    }
    number
}
