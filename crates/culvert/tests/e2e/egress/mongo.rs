//! The five examples, between MongoDB's Python driver and a `mongod` that requires TLS.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, iter};

use serde_json::{Value, json};

use super::{Fixture, HOST, OPENED, PORT, Running, hello};
use crate::harness::{CLIENT, eventually};

const CULVERT: &str = env!("CARGO_BIN_EXE_culvert");
const DRIVER: &str = include_str!("mongo_client.py");

struct Mongod(Child);

impl Mongod {
    fn start(fixture: &Fixture) -> Self {
        let issued = fixture.ca.issue_for_names(&["*.db.example.com"]);
        fixture.write("mongod.pem", &(issued.certificate + &issued.key));
        fs::create_dir(fixture.path("data")).unwrap();
        let flags = format!(
            "--dbpath data --bind_ip {HOST} --nounixsocket --wiredTigerCacheSizeGB 0.25 \
             --tlsMode requireTLS --tlsCertificateKeyFile mongod.pem \
             --tlsCAFile certs/web/root-cert.pem --tlsAllowConnectionsWithoutCertificates"
        );
        let mut command = Command::new("mongod");
        command
            .args(flags.split(' '))
            .current_dir(fixture.dir.path());
        command.stdout(File::create(fixture.path("mongod.log")).unwrap());
        let mut mongod = Self(fixture.outside.spawn(&mut command).expect("mongod on PATH"));
        eventually("mongod to listen", || {
            let log = fs::read_to_string(fixture.path("mongod.log")).unwrap();
            assert_eq!(mongod.0.try_wait().unwrap(), None, "{log}");
            log.contains("Waiting for connections").then_some(())
        });
        mongod
    }
}

impl Drop for Mongod {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Writes documents through `host` and reads them back. Gives the client as mongod saw it.
fn round_trip(fixture: &Fixture, host: &str, collection: &str) -> SocketAddr {
    let document = |id| json!({"_id": id, "case": collection, "text": format!("{id:é>300}")});
    let documents = Value::from_iter((0..500).map(document));
    let input = fixture.path(fixture.write("documents.json", &documents.to_string()));
    let mut command = Command::new("python3");
    command.args([
        "-X",
        "utf8",
        "-c",
        DRIVER,
        &fixture.names.address().ip().to_string(),
    ]);
    command
        .arg(fixture.path("certs/web/root-cert.pem"))
        .args([host, collection]);
    command
        .stdin(File::open(input).unwrap())
        .stderr(Stdio::piped());
    let output = fixture.web.enter(|| command.output()).unwrap();
    assert!(
        output.status.success(),
        "{collection}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        answer["documents"] == documents,
        "{collection}: the documents came back changed"
    );
    answer["source"].as_str().unwrap().parse().unwrap()
}

/// Fails unless `proxy` has carried the documents both ways, and all of its connections have `labels`.
#[track_caller]
fn expect_carried(proxy: &Running, labels: &[&str]) {
    assert_eq!(
        proxy.metric(OPENED, labels),
        proxy.metric(OPENED, &[]),
        "{labels:?}"
    );
    for name in [
        "istio_tcp_received_bytes_total",
        "istio_tcp_sent_bytes_total",
    ] {
        assert!(proxy.metric(name, labels) > 250_000.0, "{name} {labels:?}");
    }
}

#[test]
fn every_case_carries_documents_by_the_path_that_it_claims() {
    let fixture = Fixture::new();
    let _mongod = Mongod::start(&fixture);
    let (web, orders) = (&fixture.web, "orders.db.example.com");
    let sidecar = |policies| Running::start(web, fixture.sidecar_command("sidecar.yaml", policies));
    let service = |host| format!("destination_service=\"{host}\"");

    let ours = Path::new(CULVERT).parent().unwrap().to_owned();
    let path =
        env::join_paths(iter::once(ours).chain(env::split_paths(&env::var_os("PATH").unwrap())));
    let mut bypass = Command::new("sh");
    bypass
        .arg(fixture.path("1-bypass.sh"))
        .env("PATH", path.unwrap());
    assert!(web.enter(|| bypass.output()).unwrap().status.success());
    let idle = sidecar(fixture.declare(&[]));
    assert_eq!(round_trip(&fixture, orders, "bypass").ip(), web.ipv4());
    assert_eq!(
        (idle.metric(OPENED, &[]), idle.refusals("undeclared")),
        (0.0, 0.0)
    );
    // The rest is still captured.
    fixture
        .call((fixture.gateway.ipv4(), PORT), b"")
        .expect_nothing();
    assert_eq!(idle.refusals("undeclared"), 1.0);
    drop(idle);

    web.run(CULVERT, "capture install --proxy-mark 1337")
        .unwrap();
    let direct = sidecar("2-sidecar.yaml");
    assert_eq!(round_trip(&fixture, orders, "sidecar").ip(), web.ipv4());
    expect_carried(&direct, &[&service(orders), r#"reporter="source""#]);
    drop(direct);

    for name in ["users.db.example.com", "payroll.db.example.com"] {
        fixture.names.set(name, &[HOST], 300);
    }
    for (config, case, host, security, caller, closed) in [
        (
            "gateway-tcp.yaml",
            "3-gateway-tcp.yaml",
            orders,
            "unknown",
            "unknown",
            "users",
        ),
        (
            "gateway.yaml",
            "4-gateway-mtls.yaml",
            orders,
            "mutual_tls",
            CLIENT,
            "users",
        ),
        (
            "gateway.yaml",
            "5-wildcard.yaml",
            "users.db.example.com",
            "mutual_tls",
            CLIENT,
            "payroll",
        ),
    ] {
        let (gateway, sidecar) = (fixture.gateway(config, case), sidecar(case));
        assert_eq!(
            round_trip(&fixture, host, case).ip(),
            fixture.gateway.ipv4()
        );
        let security = format!("connection_security_policy=\"{security}\"");
        let scheme = if caller == CLIENT { "spiffe://" } else { "" };
        let principal = format!("source_principal=\"{scheme}{caller}\"");
        expect_carried(&sidecar, &[&service(host), &security]);
        expect_carried(&gateway, &[&service(host), &security, &principal]);
        fixture.call((HOST, PORT), &hello(closed)).expect_nothing();
    }
}
