//! A waypoint and its caller's proxy on the loopback of one namespace.

use std::fs;
use std::net::SocketAddr;

use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

use crate::harness::CLIENT;
use crate::harness::proxy::Proxy;

const WAYPOINT: &str = "cluster.local/ns/foo/sa/waypoint";

/// The cases that end otherwise at a waypoint, as `docs/waypoint.md` says.
const EXCEPTIONS: [&str; 7] = [
    // Endpoints get HTTP/1.1.
    "/echo --http1.0",
    "http_1_0_without_a_host",
    // The waypoint answers pings, and turns a reset before the response into 503.
    "keepalive_finds_a_hung_server",
    "the server's reset code",
    "WebSocket (RFC 8441)",
    // Their `:path` and `:authority` are not those of a URI.
    r#"/echo?{"a":[1|2]} --globoff --http2-prior-knowledge"#,
    "list_of_addresses",
];

/// Whether two outcomes differ in more than the headers that speak of one connection.
pub(super) fn differs(case: &str, got: &str, direct: &str) -> bool {
    const HOP_BY_HOP: [&str; 5] = ["connection", "close", "keep-alive", "timeout=5", "upgrade"];
    let [got, direct] = [got, direct].map(|outcome| {
        let outcome = outcome.replace(r"\r\n", " ");
        let words = outcome.split(|it| r#" "',:[](){}\"#.contains(it));
        let is_kept =
            |word: &&str| !word.is_empty() && !HOP_BY_HOP.contains(&&*word.to_lowercase());
        Vec::from_iter(words.filter(is_kept).map(str::to_owned))
    });
    got != direct && !EXCEPTIONS.contains(&case)
}

pub(super) struct Waypoint {
    pub(super) proxy: Proxy,
    pub(super) client: Proxy,
    _dir: TempDir,
}

impl Waypoint {
    /// For a Service whose one endpoint is `application`. It takes fixed ports.
    pub(super) fn in_front_of(application: SocketAddr) -> Self {
        let (dir, ca) = (TempDir::new().unwrap(), TestCa::new());
        let (path, ports) = (
            |name| dir.path().join(name),
            format!("{{80: {}}}", application.port()),
        );
        let mesh = format!(
            "workloads:
  - {{name: waypoint, namespace: foo, serviceAccount: waypoint, workloadIps: [192.0.2.1], protocol: HBONE}}
  - {{name: app, namespace: foo, workloadIps: [{}], services: {{foo/app.foo.svc.cluster.local: {ports}}}}}
services:
  - {{name: app, namespace: foo, hostname: app.foo.svc.cluster.local, vips: [/198.51.100.1], ports: {ports},
     waypoint: {{destination: /192.0.2.1, hboneMtlsPort: 15008}}}}",
            application.ip()
        );
        ca.write_dir(WAYPOINT, path("waypoint"));
        ca.write_dir(CLIENT, path("client"));
        fs::write(path("policies.yaml"), "# no policies").unwrap();
        let config = format!(
            "version: 1\ncertDir: waypoint\npolicies: policies.yaml\n\
             gateway: {{name: waypoint, allowedAddresses: ['{application}']}}"
        );
        let mut command = Proxy::configured(&path("waypoint.yaml"), &config);
        command.arg("waypoint").envs([
            ("PROXY_WORKLOAD_INFO", "foo/waypoint/waypoint"),
            ("XDS_ADDRESS", ""),
            ("LOCAL_XDS", &mesh),
        ]);
        let forward = format!(
            "version: 1\ncertDir: client\n\
             forwards: [{{listen: '127.0.0.1:0', to: '198.51.100.1:80', hbone: '127.0.0.1:15008', identity: 'spiffe://{WAYPOINT}'}}]"
        );
        Self {
            proxy: Proxy::start(&mut command),
            client: Proxy::with_config(&path("client.yaml"), &forward),
            _dir: dir,
        }
    }
}
