//! Two captured pods: applications dial each other as usual, and the proxies step in.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::Pods;
use tempfile::TempDir;

use crate::harness::proxy::Proxy;
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{Application, End, Wire, converse, exchange_bulk};
use crate::harness::{CLIENT, SERVER, authorization, resource};
use crate::pods::{capturing_proxy, connect, workload};

const PORT: u16 = 8080;
const VIPS: [&str; 2] = ["192.0.2.100", "2001:db8::100"];

struct Mesh {
    client: Proxy,
    server: Proxy,
    application: Application,
    pods: Pods,
    dir: TempDir,
}

impl Mesh {
    fn start(policies: &str) -> Self {
        let (pods, dir, ca) = (
            Pods::new().unwrap(),
            tempfile::tempdir().unwrap(),
            TestCa::new(),
        );
        let path = |name| dir.path().join(name);
        ca.write_dir(CLIENT, path("client"));
        ca.write_dir(SERVER, path("server"));
        fs::write(
            path("rules.yaml"),
            crate::harness::pair::policy_file(policies),
        )
        .unwrap();
        let [(client_v4, server_v4), (client_v6, server_v6)] = families(&pods);
        let mesh = format!(
            "workloads:\n{}{}services:\n- {{name: httpbin, namespace: foo, hostname: httpbin.foo.svc.cluster.local, \
             vips: ['/{}', '/{}'], ports: {{80: {PORT}}}}}\n",
            workload("shop", "web", &[client_v4, client_v6], ""),
            workload(
                "foo",
                "httpbin",
                &[server_v4, server_v6],
                &format!("foo/httpbin.foo.svc.cluster.local: {{80: {PORT}}}")
            ),
            VIPS[0],
            VIPS[1],
        );
        pods.client.capture().unwrap();
        pods.server.capture().unwrap();
        let client = pods
            .client
            .enter(|| Proxy::start(&mut capturing_proxy("shop/web/web", &mesh, &path("client"))));
        let server = pods.server.enter(|| {
            let mut command = capturing_proxy("foo/httpbin/httpbin", &mesh, &path("server"));
            Proxy::start(command.arg("--policies").arg(path("rules.yaml")))
        });
        let application = pods.server.enter(|| Application::bind(("::", PORT)));
        Self {
            client,
            server,
            application,
            pods,
            dir,
        }
    }

    /// Dials as the client's application does, so that its proxy captures the connection.
    fn call(&self, ip: IpAddr, port: u16) -> Wire {
        self.pods.client.enter(|| Wire::connect((ip, port)))
    }

    /// Dials past the client's proxy, as a caller outside the mesh does.
    fn call_in_plaintext(&self, source: IpAddr, ip: IpAddr, port: u16) -> Wire {
        Wire::new(
            self.pods
                .client
                .enter(|| connect(source, (ip, port).into(), true)),
        )
    }
}

/// The client's and the server's address, in each family.
fn families(pods: &Pods) -> [(IpAddr, IpAddr); 2] {
    let (client, server) = (&pods.client, &pods.server);
    [
        (client.ipv4().into(), server.ipv4().into()),
        (client.ipv6().into(), server.ipv6().into()),
    ]
}

fn peer_ip(application: &Wire) -> IpAddr {
    application
        .stream()
        .peer_addr()
        .unwrap()
        .ip()
        .to_canonical()
}

fn strict() -> String {
    resource("PeerAuthentication", "strict", "{mtls: {mode: STRICT}}")
}

#[test]
fn captured_traffic_crosses_under_mtls_and_keeps_its_source_address() {
    let mesh = Mesh::start(&strict());
    for (client, server) in families(&mesh.pods) {
        let (mut caller, mut application) = (mesh.call(server, PORT), mesh.application.accept());
        assert_eq!(peer_ip(&application), client);
        exchange_bulk(&mut caller, &mut application, 20_000_003);
        caller.finish();
        application.expect_end(End::Fin);
        application.reset();
        caller.expect_end(End::Reset);
        mesh.server.wait_for_log(&[
            "connection complete",
            CLIENT,
            &SocketAddr::new(server, PORT).to_string(),
        ]);
    }
}

#[test]
fn a_service_address_leads_to_its_endpoint_and_target_port() {
    let mesh = Mesh::start(&strict());
    for (vip, (client, _)) in VIPS.iter().zip(families(&mesh.pods)) {
        let vip = vip.parse().unwrap();
        let (mut caller, mut application) = (mesh.call(vip, 80), mesh.application.accept());
        assert_eq!(peer_ip(&application), client);
        converse(&mut caller, &mut application);
        mesh.call(vip, PORT).expect_nothing();
        mesh.application.expect_no_connection();
    }
    for proxy in [&mesh.client, &mesh.server] {
        proxy.wait_for_log(&["connection complete", "httpbin.foo.svc.cluster.local"]);
    }
}

#[test]
fn path_rules_hold_by_pod_address_by_service_and_in_plaintext() {
    let rule = "{action: DENY, rules: [{to: [{operation: {ports: ['8080'], paths: [/admin]}}]}]}";
    let mesh = Mesh::start(&authorization("closed", rule));
    for (vip, (client, server)) in VIPS.iter().zip(families(&mesh.pods)) {
        let ways: [&dyn Fn() -> Wire; 3] = [
            &|| mesh.call(server, PORT),
            &|| mesh.call(vip.parse().unwrap(), 80),
            &|| mesh.call_in_plaintext(client, server, PORT),
        ];
        for call in ways {
            let (mut caller, mut application) = (call(), mesh.application.accept());
            assert_eq!(peer_ip(&application), client);
            assert_eq!(caller.get("/admin").status(), 403);
            caller.send_get("/open");
            assert_eq!(application.serve().start_line(), "GET /open HTTP/1.1");
            assert_eq!(caller.message().status(), 200);
        }
    }
}

#[test]
fn plaintext_gets_through_until_mtls_is_strict() {
    let mesh = Mesh::start("");
    for (client, server) in families(&mesh.pods) {
        let (mut caller, mut application) = (
            mesh.call_in_plaintext(client, server, PORT),
            mesh.application.accept(),
        );
        assert_eq!(peer_ip(&application), client);
        converse(&mut caller, &mut application);
    }
    mesh.server
        .reload(|| fs::write(mesh.dir.path().join("rules.yaml"), strict()).unwrap());
    for (client, server) in families(&mesh.pods) {
        let mut intruder = mesh.call_in_plaintext(client, server, PORT);
        intruder.offer("intruder");
        intruder.expect_nothing();
        converse(&mut mesh.call(server, PORT), &mut mesh.application.accept());
    }
}

#[test]
fn nobody_reaches_the_proxys_own_ports_or_another_host_through_it() {
    let mesh = Mesh::start("");
    let certificate = Certificate::read(&mesh.dir.path().join("client"));
    let at_home = mesh.pods.client.enter(|| Application::bind(("::", PORT)));
    for (client, server) in families(&mesh.pods) {
        let stream = mesh
            .pods
            .client
            .enter(|| connect(client, (server, 15008).into(), true));
        let tunnel = Tunnel::open(stream, Some(&certificate), None).unwrap();
        let refusal =
            |ip: IpAddr, port| tunnel.connect(SocketAddr::new(ip, port), b"intruder").err();
        for port in [15000, 15001, 15006, 15008, 15020, 15021] {
            assert_eq!(refusal(server, port), Some(Some(503)), "{port}");
        }
        for (ip, port) in [
            (client, PORT),
            ([127, 0, 0, 1].into(), PORT),
            ([127, 0, 0, 1].into(), 15000),
        ] {
            assert_eq!(refusal(ip, port), Some(Some(400)), "{ip}:{port}");
        }
        for port in [15000, 15001, 15006] {
            let mut intruder = mesh.call_in_plaintext(client, server, port);
            intruder.offer("GET /config_dump HTTP/1.1\r\nHost: a\r\n\r\n");
            intruder.expect_nothing();
        }
        let _control = tunnel
            .connect(SocketAddr::new(server, PORT), b"control")
            .unwrap();
        mesh.application.accept().expect("control");
    }
    at_home.expect_no_connection();
}
