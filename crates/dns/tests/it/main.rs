//! The DNS proxy on loopback, between scripted clients and scripted upstream servers.

mod answers;
mod forwarding;
mod reverse;
mod wire;

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use culvert_dns::metrics::Counts;
use culvert_dns::{PodContext, Resolver, SocketFactory, serve_tcp, serve_udp};
use culvert_mesh::{
    InboundPorts, NamespacedHost, Registry, Service, ServiceName, Snapshot, View, Workload,
};
use culvert_policy::{Engine, Options, Resources};
use culvert_testkit::certs::id;
use socket2::{Domain, Socket, Type};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
struct Pod(Arc<Mutex<Option<View>>>);

impl PodContext for Pod {
    fn view(&self) -> Option<View> {
        self.0.lock().unwrap().clone()
    }
}

impl SocketFactory for Pod {
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        Socket::new(domain, kind.nonblocking(), None)
    }
}

/// The proxy of a pod in the namespace `shop`, on a thread of its own.
struct Proxy {
    udp: SocketAddr,
    tcp: SocketAddr,
    resolver: Arc<Resolver>,
    pod: Pod,
    stop: CancellationToken,
    thread: JoinHandle<()>,
}

impl Proxy {
    fn start(registry: Registry, upstreams: &[SocketAddr]) -> Self {
        let resolver = Resolver::with_upstreams("Cluster.Local.", upstreams.into());
        let proxy = Self::on(UdpSocket::bind("127.0.0.1:0").unwrap(), resolver);
        proxy.describe(registry);
        proxy
    }

    /// Its pod is not yet known.
    fn on(socket: UdpSocket, resolver: Resolver) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (udp, tcp) = (socket.local_addr().unwrap(), listener.local_addr().unwrap());
        let (resolver, pod, stop) = (Arc::new(resolver), Pod::default(), CancellationToken::new());
        let shared = (resolver.clone(), pod.clone(), stop.clone());
        let thread = thread::spawn(move || {
            let (resolver, pod, stop) = shared;
            let context: Rc<dyn PodContext> = Rc::new(pod);
            let udp = serve_udp(resolver.clone(), context.clone(), socket, stop.clone());
            let tcp = serve_tcp(resolver, context, listener, stop);
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().unwrap();
            runtime
                .block_on(async { tokio::try_join!(udp, tcp) })
                .unwrap();
        });
        Self {
            udp,
            tcp,
            resolver,
            pod,
            stop,
            thread,
        }
    }

    /// The sums over all label sets.
    fn stats(&self) -> Counts {
        let mut sum = Counts::default();
        for (_, counts) in self.resolver.counts() {
            sum.add(&counts);
        }
        sum
    }

    fn describe(&self, registry: Registry) {
        let resources = Resources::empty(&Options::default());
        let engine = Engine::compile(&resources, &[], &Default::default());
        let inbound_ports = InboundPorts::Listed(Default::default());
        let snapshot = Snapshot::new(workload("client").into(), inbound_ports.into(), engine);
        *self.pod.0.lock().unwrap() = Some(View::new(registry.into(), snapshot.into()));
    }
}

fn workload(name: &str) -> Workload {
    Workload {
        uid: name.into(),
        ..Workload::new(name, id("cluster.local/ns/shop/sa/default"))
    }
}

/// A service in `shop`. An address may follow `network/`.
fn service(hostname: &str, vips: &[&str]) -> Service {
    let vips = vips.iter().map(|vip| {
        let (network, ip) = vip.split_once('/').unwrap_or(("", vip));
        (network.to_owned(), ip.parse().unwrap())
    });
    Service {
        vips: vips.collect(),
        ..Service::new(ServiceName {
            name: hostname.into(),
            namespace: "shop".into(),
            hostname: hostname.into(),
        })
    }
}

fn endpoint(hostname: &str, addresses: &[&str]) -> Workload {
    let key = NamespacedHost {
        namespace: "shop".into(),
        hostname: hostname.into(),
    };
    Workload {
        addresses: addresses.iter().map(|ip| ip.parse().unwrap()).collect(),
        services: vec![(key, Default::default())],
        ..workload(addresses[0])
    }
}

fn registry(services: impl IntoIterator<Item = Service>) -> Registry {
    let mut registry = Registry::default();
    for service in services {
        registry.insert_service(service);
    }
    registry
}
