//! External hosts, through a sidecar and a gateway. Every address is one of the test's own pods.

mod gateway;
mod hosts;
mod mistakes;
mod mongo;
mod sidecar;
mod unknown_policies;
mod upgrades;
mod waypoint;

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::{Lan, NameServer, Pod};
use tempfile::TempDir;

use crate::harness::cluster::ConnectionEnds;
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::{Certificate, Tunnel, client_hello};
use crate::harness::wire::{Application, Wire, converse, dial};
use crate::harness::{CLIENT, STRANGER};
use crate::pods::capturing_proxy;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/examples/egress");
const OPENED: &str = "istio_tcp_connections_opened_total";
const PORT: u16 = 27017;
/// Both belong to the pod outside the mesh.
const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 20));
const OTHER_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 21));

const TLS: &str = "ports: [{number: 27017, name: tls, protocol: TLS}]";

/// The network that the examples describe, and a copy of their folder.
struct Fixture {
    web: Pod,
    gateway: Pod,
    outside: Pod,
    names: NameServer,
    ca: TestCa,
    dir: TempDir,
    _lan: Lan,
}

impl Fixture {
    fn new() -> Self {
        let (lan, ca, dir) = (Lan::new().unwrap(), TestCa::new(), TempDir::new().unwrap());
        let [web, gateway, outside] = [1, 2, 20].map(|host| lan.join(host).unwrap());
        outside.add_address(OTHER_HOST).unwrap();
        for file in fs::read_dir(EXAMPLES).unwrap().map(Result::unwrap) {
            if file.path().is_file() {
                fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
            }
        }
        let egress = "cluster.local/ns/shop/sa/egress";
        for (name, identity) in [("web", CLIENT), ("egress", egress), ("stranger", STRANGER)] {
            ca.write_dir(identity, dir.path().join("certs").join(name));
        }
        let names = NameServer::start(&lan.gateway).unwrap();
        names.set("orders.db.example.com", &[HOST], 300);
        Self {
            web,
            gateway,
            outside,
            names,
            ca,
            dir,
            _lan: lan,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes `name` in one step, and gives it back.
    fn write<'a>(&self, name: &'a str, text: &str) -> &'a str {
        fs::write(self.path("draft"), text).unwrap();
        fs::rename(self.path("draft"), self.path(name)).unwrap();
        name
    }

    /// Writes the file of Istio resources.
    fn declare(&self, resources: &[&str]) -> &'static str {
        self.write(
            "resources.yaml",
            crate::harness::pair::policy_file(&resources.concat()),
        )
    }

    fn sidecar_command(&self, config: &str, policies: &str) -> Command {
        let mesh = fs::read_to_string(self.path("mesh.yaml")).unwrap();
        let mut command = capturing_proxy("shop/web/web", &mesh, &self.path("certs/web"));
        with_files(&mut command, self.dir.path(), config, policies);
        command
    }

    fn gateway_command(&self, config: &str, policies: &str) -> Command {
        let mut command = Proxy::command();
        with_files(&mut command, self.dir.path(), config, policies);
        command
    }

    /// Captures the web pod's traffic, and starts the examples' sidecar there.
    fn sidecar(&self, policies: &str) -> Running<'_> {
        self.web.capture().unwrap();
        Running::start(&self.web, self.sidecar_command("sidecar.yaml", policies))
    }

    fn gateway(&self, config: &str, policies: &str) -> Running<'_> {
        Running::start(&self.gateway, self.gateway_command(config, policies))
    }

    fn listen(&self, ip: IpAddr, port: u16) -> Application {
        self.outside.enter(|| Application::bind((ip, port)))
    }

    /// Connects from the web pod, and sends `first`.
    fn call(&self, to: impl Into<SocketAddr>, first: &[u8]) -> Wire {
        let to = to.into();
        let mut wire = self.web.enter(|| Wire::connect(to));
        wire.offer(first);
        wire
    }

    /// Shows that a connection which starts with `first` arrives whole at `host`.
    #[track_caller]
    fn reach(&self, to: impl Into<SocketAddr>, first: &[u8], host: &Application) -> ConnectionEnds {
        let mut client = self.call(to, first);
        let server = arrive(&mut client, first, host);
        ConnectionEnds { client, server }
    }

    /// A tunnel to the gateway that no sidecar has vetted, with the certificate `name`.
    fn tunnel(&self, name: &str) -> Tunnel {
        let to = (self.gateway.ipv4(), 15008).into();
        let stream = self.outside.enter(|| dial(to, |_| Ok(())));
        let certificate = Certificate::read(&self.path("certs").join(name));
        Tunnel::open(stream, Some(&certificate), None).unwrap()
    }
}

fn with_files(command: &mut Command, dir: &Path, config: &str, policies: &str) {
    command
        .current_dir(dir)
        .args(["--config", config, "--policies", policies]);
}

/// A proxy in its pod.
struct Running<'a> {
    proxy: Proxy,
    pod: &'a Pod,
}

impl<'a> Running<'a> {
    fn start(pod: &'a Pod, mut command: Command) -> Self {
        pod.run("iptables", "-t mangle -A POSTROUTING -o eth0 -p tcp --syn")
            .unwrap();
        let proxy = pod.enter(|| Proxy::start(&mut command));
        Self { proxy, pod }
    }

    fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        self.pod.enter(|| self.proxy.metric(name, labels))
    }

    fn refusals(&self, reason: &str) -> f64 {
        self.metric(
            "culvert_egress_refusals_total",
            &[&format!("reason=\"{reason}\"")],
        )
    }

    /// The IPv4 SYNs that have left the pod.
    fn syns(&self) -> usize {
        let rules = self
            .pod
            .run("iptables", "-t mangle -nvxL POSTROUTING")
            .unwrap();
        let packets = rules.lines().last().unwrap().split_whitespace().next();
        packets.unwrap().parse().unwrap()
    }
}

impl std::ops::Deref for Running<'_> {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}

/// Takes `client`'s connection at `host`, which must get `first` and then carry bytes both ways.
#[track_caller]
fn arrive(client: &mut Wire<impl Read + Write>, first: &[u8], host: &Application) -> Wire {
    let mut server = host.accept();
    server.expect(first);
    converse(client, &mut server);
    server
}

/// A ClientHello for `label.db.example.com`.
fn hello(label: &str) -> Vec<u8> {
    client_hello(&format!("{label}.db.example.com"))
}

/// A ServiceEntry in `shop`. `gateway` may be `none`.
fn entry(name: &str, gateway: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: networking.istio.io/v1\nkind: ServiceEntry\n\
         metadata: {{name: {name}, namespace: shop, labels: {{istio.io/use-waypoint: {gateway}}}}}\n\
         spec: {{{spec}}}\n"
    )
}

/// `*.db.example.com`, resolved by name.
fn wildcard(gateway: &str) -> String {
    let spec = format!("hosts: ['*.db.example.com'], resolution: DNS, {TLS}");
    entry("databases", gateway, &spec)
}

/// An AuthorizationPolicy in `shop`.
fn policy(name: &str, spec: &str) -> String {
    crate::harness::authorization(name, &format!("{{{spec}}}"))
        .replace("namespace: foo", "namespace: shop")
}

fn for_entry(name: &str) -> String {
    format!("targetRefs: [{{group: networking.istio.io, kind: ServiceEntry, name: {name}}}]")
}

fn only(principal: &str) -> String {
    format!("rules: [{{from: [{{source: {{principals: [{principal}]}}}}]}}]")
}
