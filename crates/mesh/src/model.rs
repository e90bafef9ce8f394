//! Workloads and services, whichever source they came from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::{fmt, iter};

use culvert_codec::codec;
use culvert_identity::SpiffeId;
use culvert_policy::Target;
use ipnet::IpNet;

use crate::egress::Endpoint;
use crate::{MetadataFields, WorkloadMetadata};

/// Service ports and the target port of each. A target of 0 is left to each endpoint.
pub type Ports = BTreeMap<u16, u16>;

/// A pod, or another machine that the mesh knows.
#[derive(Debug, Clone)]
pub struct Workload {
    /// The control plane's id for it.
    pub uid: Arc<str>,
    /// The pod's name.
    pub name: String,
    /// The identity that its proxy proves.
    pub identity: SpiffeId,
    /// Its labels in metrics.
    pub metadata: WorkloadMetadata,
    /// What owns the pod: `deployment`, `cronjob`, `pod` or `job`.
    pub kind: String,
    /// Its addresses, which mean something only on its network.
    pub addresses: Vec<IpAddr>,
    /// A DNS name, used when no address fits.
    pub hostname: Option<String>,
    /// Where it runs.
    pub locality: Locality,
    /// Whether it takes HBONE. If not, it is dialled in plaintext.
    pub hbone: bool,
    /// Whether it ends tunnels itself, as a waypoint or a sidecar does.
    pub native_tunnel: bool,
    /// Whether it shares its node's addresses, which then do not identify it.
    pub host_network: bool,
    /// How it takes tunnelled traffic, if not as it is on the port that was asked for.
    pub application_tunnel: Option<ApplicationTunnel>,
    /// The way to it from other networks. Boxed, since few meshes have several.
    pub network_gateway: Option<Box<GatewayAddress>>,
    /// Whether services may send it traffic.
    pub healthy: bool,
    /// Its weight among a service's endpoints.
    pub capacity: u32,
    /// The waypoint for traffic sent to its addresses.
    pub waypoint: Option<GatewayAddress>,
    /// The services that it is an endpoint of, with its own target ports.
    pub services: Vec<(NamespacedHost, Ports)>,
    /// The policies that select it, each as `namespace/name`.
    pub policies: Vec<String>,
    /// Why it could not be read in full. Connections to it then fail, with this reason.
    pub rejected: Option<Box<str>>,
}

impl Workload {
    /// Whether it is a pod, whose address Kubernetes gave, and no entry's author.
    pub fn is_pod(&self) -> bool {
        self.uid.contains("//Pod/")
    }

    /// Whether it is only a line among a ServiceEntry's `endpoints`.
    pub(crate) fn is_inline_endpoint(&self) -> bool {
        self.uid.contains("/networking.istio.io/ServiceEntry/")
    }

    /// A healthy HBONE workload of which only the name and identity are known.
    pub fn new(name: &str, identity: SpiffeId) -> Self {
        let fields = MetadataFields {
            namespace: identity.namespace(),
            workload: name,
            ..MetadataFields::default()
        };
        Self {
            uid: Arc::default(),
            name: name.to_owned(),
            metadata: WorkloadMetadata::new(fields),
            identity,
            kind: String::new(),
            addresses: Vec::new(),
            hostname: None,
            locality: Locality::default(),
            hbone: true,
            native_tunnel: false,
            host_network: false,
            application_tunnel: None,
            network_gateway: None,
            healthy: true,
            capacity: 1,
            waypoint: None,
            services: Vec::new(),
            policies: Vec::new(),
            rejected: None,
        }
    }

    /// The addresses that identify it.
    pub(crate) fn own_addresses(&self) -> &[IpAddr] {
        if self.host_network {
            &[]
        } else {
            &self.addresses
        }
    }
}

/// How a proxy that runs behind the node proxy, such as a sandwiched waypoint, takes its callers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ApplicationTunnel {
    /// Whether each connection starts with a PROXY header.
    pub is_proxy_protocol: bool,
    /// The one port that takes them all.
    pub port: Option<u16>,
}

/// Where a workload runs.
#[derive(Debug, Clone, Default)]
pub struct Locality {
    /// The network; empty for the default one.
    pub network: String,
    /// The cluster's id.
    pub cluster: String,
    /// The cloud region.
    pub region: String,
    /// The availability zone.
    pub zone: String,
    /// A division of the zone.
    pub subzone: String,
    /// The node's name.
    pub node: String,
}

impl Locality {
    pub(crate) fn get(&self, scope: Scope) -> &str {
        match scope {
            Scope::Network => &self.network,
            Scope::Cluster => &self.cluster,
            Scope::Region => &self.region,
            Scope::Zone => &self.zone,
            Scope::Subzone => &self.subzone,
            Scope::Node => &self.node,
        }
    }
}

/// One field of a [`Locality`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the field of the same name")]
pub enum Scope {
    Network,
    Cluster,
    Region,
    Zone,
    Subzone,
    Node,
}

/// A Kubernetes Service or an Istio ServiceEntry, from istiod or from a file.
#[derive(Debug, Clone)]
pub struct Service {
    /// Its names.
    pub name: Arc<ServiceName>,
    /// Its further hosts, if it is an entry from a file. istiod sends a service for each host.
    pub aliases: Vec<String>,
    /// Its virtual addresses, each with its network.
    pub vips: Vec<(String, IpAddr)>,
    /// Its virtual address ranges, each with its network.
    pub cidr_vips: Vec<(String, IpNet)>,
    /// Its ports.
    pub ports: Ports,
    /// The protocol of each port, if it is an entry from a file.
    pub protocols: BTreeMap<u16, Protocol>,
    /// The ports that istiod says have a declared protocol.
    pub app_protocols: Box<[(u16, AppProtocol)]>,
    /// Where its endpoints are found.
    pub endpoints: EndpointSource,
    /// Identities that its endpoints may prove besides their own.
    pub subject_alt_names: Vec<SpiffeId>,
    /// The waypoint for traffic sent to its addresses.
    pub waypoint: Option<GatewayAddress>,
    /// The waypoints that share that traffic in its place, each with its weight.
    pub weighted_waypoints: Vec<(GatewayAddress, u32)>,
    /// The egress gateway that the label `istio.io/use-waypoint` names, in an entry from a file.
    pub egress_gateway: Option<String>,
    /// How an endpoint is chosen.
    pub balancing: Balancing,
    /// Whether unhealthy endpoints get traffic too.
    pub allow_unhealthy: bool,
    /// The only address family that its endpoints are reached on, if there is a restriction.
    pub family: Option<Family>,
    /// Whether it wins over other services with its address or hostname.
    pub canonical: bool,
    /// The namespaces that may use it; `None` for all.
    pub export_to: Option<Vec<String>>,
    /// Why it could not be read in full. Connections to it then fail, with this reason.
    pub rejected: Option<Box<str>>,
}

impl Service {
    /// A public service with no address and no port.
    pub fn new(name: ServiceName) -> Self {
        Self {
            name: Arc::new(name),
            aliases: Vec::new(),
            vips: Vec::new(),
            cidr_vips: Vec::new(),
            ports: Ports::new(),
            protocols: BTreeMap::new(),
            app_protocols: Box::default(),
            endpoints: EndpointSource::Workloads,
            subject_alt_names: Vec::new(),
            waypoint: None,
            weighted_waypoints: Vec::new(),
            egress_gateway: None,
            balancing: Balancing::Random,
            allow_unhealthy: false,
            family: None,
            canonical: false,
            export_to: None,
            rejected: None,
        }
    }

    /// Whether workloads in `namespace` may use it.
    pub fn is_exported_to(&self, namespace: &str) -> bool {
        (self.export_to.as_ref()).is_none_or(|to| to.iter().any(|it| it == namespace))
    }

    /// What is declared to be spoken on `port`.
    pub fn app_protocol(&self, port: u16) -> Option<AppProtocol> {
        let found = self.app_protocols.iter().find(|(it, _)| *it == port);
        found.map(|(_, protocol)| *protocol)
    }

    /// The ports that are declared TCP or TLS.
    pub(crate) fn tcp_ports(&self) -> impl Iterator<Item = u16> {
        let declared = self.app_protocols.iter();
        declared.filter_map(|&(port, protocol)| (protocol == AppProtocol::Tcp).then_some(port))
    }

    /// The resource that declares it, as a policy or a route names that.
    pub fn target(&self) -> Target {
        let ServiceName {
            name,
            namespace,
            hostname,
        } = &*self.name;
        let is_service = self.has_cluster_hostname() && hostname.split('.').next() == Some(name);
        let kind = if is_service {
            "Service"
        } else {
            "ServiceEntry"
        };
        Target::new(kind, namespace, name)
    }

    /// Its hostname and its aliases. One that starts with `*.` stands for every name under the rest.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &String> {
        iter::once(&self.name.hostname).chain(&self.aliases)
    }

    /// Its virtual addresses and ranges, on any network.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpNet> {
        let vips = self.vips.iter().map(|&(_, ip)| IpNet::from(ip));
        vips.chain(self.cidr_vips.iter().map(|&(_, range)| range))
    }

    /// The endpoints that it lists itself for `port`.
    pub(crate) fn listed_endpoints(&self, port: u16) -> &[Endpoint] {
        match &self.endpoints {
            EndpointSource::Listed(by_port) => by_port.get(&port).map_or(&[], Vec::as_slice),
            EndpointSource::Workloads | EndpointSource::Dns => &[],
        }
    }

    /// Whether it is a Kubernetes Service, whose addresses come from a range that holds nothing else.
    pub(crate) fn is_kubernetes(&self) -> bool {
        self.name.hostname.split('.').nth(2) == Some("svc")
    }

    /// Whether its hostname is one that Kubernetes gives to a Service of its own namespace.
    pub(crate) fn has_cluster_hostname(&self) -> bool {
        let mut labels = self.name.hostname.split('.').skip(1);
        labels.next() == Some(&self.name.namespace) && labels.next() == Some("svc")
    }

    /// Every waypoint that it names.
    pub(crate) fn waypoints(&self) -> impl Iterator<Item = &GatewayAddress> {
        let weighted = self.weighted_waypoints.iter().map(|(waypoint, _)| waypoint);
        self.waypoint.iter().chain(weighted)
    }

    /// Whether what `namespace` declares at an endpoint's address changes the way there. Any
    /// namespace can claim any address, and that must not take over another's Kubernetes Service.
    pub(crate) fn trusts(&self, namespace: &str) -> bool {
        !self.has_cluster_hostname() || namespace == self.name.namespace
    }

    /// The port on which an endpoint with `own` mappings serves `port`.
    pub(crate) fn target_port(&self, own: Option<&Ports>, port: u16) -> Option<u16> {
        let usable = |ports: &Ports| ports.get(&port).copied().filter(|&target| target != 0);
        own.and_then(usable).or_else(|| usable(&self.ports))
    }
}

/// What clients speak on a service's port, as far as routing needs to know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// Anything whose first bytes name no host.
    Tcp,
    /// TLS, whose ClientHello names the server.
    Tls,
    /// HTTP/1, whose requests have a `Host`.
    Http,
}

/// What a Service or a ServiceEntry declares that one of its ports speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AppProtocol {
    /// HTTP/1.1.
    Http1,
    /// HTTP/2 or gRPC.
    Http2,
    /// Anything else, TLS included.
    Tcp,
}

/// Where a service's endpoints are found.
#[derive(Debug, Clone)]
pub enum EndpointSource {
    /// They are the workloads that name the service.
    Workloads,
    /// The service lists them, for each of its ports.
    Listed(BTreeMap<u16, Vec<Endpoint>>),
    /// They are the addresses that DNS gives for the host.
    Dns,
}

/// A service as metrics name it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ServiceName {
    /// The short name.
    pub name: String,
    /// The namespace.
    pub namespace: String,
    /// The full DNS name.
    pub hostname: String,
}

/// How a service picks among its endpoints.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Balancing {
    /// Any endpoint.
    Random,
    /// Only endpoints that share all of these with the caller.
    Strict(Vec<Scope>),
    /// The endpoints that share the longest leading run of these with the caller.
    Failover(Vec<Scope>),
    /// None: the caller's destination is dialled as it is.
    Passthrough,
}

/// An address family.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    pub(crate) fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// A reference to a waypoint, or to the gateway of a network.
#[derive(Debug, Clone)]
pub struct GatewayAddress {
    /// The service or workload that is the waypoint.
    pub target: GatewayTarget,
    /// Its HBONE port.
    pub port: u16,
}

/// The two ways to name a waypoint.
#[derive(Debug, Clone)]
pub enum GatewayTarget {
    /// A network and an address on it.
    Address(String, IpAddr),
    /// A hostname.
    Host(NamespacedHost),
}

impl fmt::Display for GatewayTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(network, ip) => write!(f, "{network}/{ip}"),
            Self::Host(host) => write!(f, "{}/{}", host.namespace, host.hostname),
        }
    }
}

/// `namespace/hostname`, the key of a service.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespacedHost {
    /// The namespace.
    pub namespace: String,
    /// The DNS name.
    pub hostname: String,
}

codec! { struct ServiceName { name, namespace, hostname } }
