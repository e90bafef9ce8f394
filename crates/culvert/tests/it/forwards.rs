//! A forward with several hosts.

use std::net::{Ipv4Addr, SocketAddr};

use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

use crate::harness::pair::call;
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, converse};
use crate::harness::{CLIENT, SERVER, STRANGER};

const RETRIES: &str = "culvert_endpoint_retries_total";

/// Hosts on addresses of loopback, whose proxies all listen on one port.
struct Fixture {
    dir: TempDir,
    ca: TestCa,
    /// Keeps that port from other tests.
    reserved: Application,
}

impl Fixture {
    fn new() -> Self {
        Self {
            dir: tempfile::tempdir().unwrap(),
            ca: TestCa::new(),
            reserved: Application::bind((Ipv4Addr::LOCALHOST, 0)),
        }
    }

    fn start(&self, name: &str, identity: &str, settings: &str) -> Proxy {
        self.ca.write_dir(identity, self.dir.path().join(name));
        let config = format!("version: 1\ncertDir: {name}\n{settings}");
        Proxy::with_config(&self.dir.path().join(format!("{name}.yaml")), &config)
    }

    fn host(&self, number: u8, identity: &str) -> (Proxy, Application) {
        let application = Application::bind((Ipv4Addr::LOCALHOST, 0));
        let listen = SocketAddr::from(([127, 0, 0, number], self.reserved.address().port()));
        let to = application.address();
        let inbound = format!("inbound: {{listen: '{listen}', ports: [{{port: 80, to: '{to}'}}]}}");
        let proxy = self.start(&format!("host-{number}"), identity, &inbound);
        (proxy, application)
    }

    fn client(&self, to: &str) -> Proxy {
        let hbone = self.reserved.address().port();
        let forward =
            format!("{{listen: 127.0.0.1:0, to: {to}, hbone: {hbone}, identity: {SERVER}}}");
        let settings = format!("metrics: 127.0.0.1:0\nforwards: [{forward}]");
        self.start("client", CLIENT, &settings)
    }
}

#[track_caller]
fn reach(client: &Proxy, application: &Application) {
    converse(&mut call(client), &mut application.accept());
}

#[test]
fn the_first_host_that_works_is_used_and_those_that_failed_are_tried_last() {
    let fixture = Fixture::new();
    let (impostor, first, second) = (
        fixture.host(3, STRANGER),
        fixture.host(4, SERVER),
        fixture.host(5, SERVER),
    );
    let client = fixture.client("[127.0.0.2:80, 127.0.0.3:80, 127.0.0.4:80, 127.0.0.5:80]");
    for _ in 0..4 {
        reach(&client, &first.1);
    }
    client.wait_for_log(&["connection complete", r#""dst.hbone_addr":"127.0.0.4:80""#]);
    assert_eq!(client.metric(RETRIES, &[]), 2.0);

    let warnings = client.logged(&["host has failed", "127.0.0.3:", STRANGER]);
    assert_eq!(warnings.len(), 1);

    // Its proxy still answers.
    drop(first.1);
    reach(&client, &second.1);
    assert_eq!(client.metric(RETRIES, &[]), 3.0);

    // When no other host is left, one that has only just failed is tried again.
    drop(second);
    let late = fixture.host(2, SERVER);
    reach(&client, &late.1);
    let retries = client.metric(RETRIES, &[]);
    reach(&client, &late.1);
    assert_eq!(client.metric(RETRIES, &[]), retries);

    drop(late);
    call(&client).expect_nothing();
    impostor.1.expect_no_connection();
}

#[test]
fn a_mistake_in_the_hosts_stops_the_start_and_names_its_line() {
    let dir = tempfile::tempdir().unwrap();
    for (keys, cause) in [
        ("to: []", "lists no host"),
        ("to: orders.example.com", "HOST:PORT"),
        ("to: 'http://orders.example.com:80'", "HOST:PORT"),
        ("to: 'a.example.com:80, b.example.com:80'", "HOST:PORT"),
        ("to: [a:80, '192.0.2:80']", "HOST:PORT"),
        ("to: 'orders.example.com:0'", "not a port"),
        ("to: [a:80, b:80], hbone: '192.0.2.2:9'", "`hbone: 9`"),
    ] {
        let config = format!(
            "version: 1\ncertDir: .\nforwards:\n- {{listen: 127.0.0.1:0, identity: {SERVER}, {keys}}}"
        );
        let mut command = Proxy::configured(&dir.path().join("client.yaml"), &config);
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(1), "{keys}");
        assert!(
            text.contains(cause) && text.contains("client.yaml:4"),
            "{keys}: {text}"
        );
    }
}
