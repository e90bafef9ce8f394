use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use culvert_control::{CertificateSource, Control, LocalYaml, MeshSource};
use culvert_mesh::InboundPorts;
use culvert_policy::{Admission, Connection, Scratch};
use culvert_proxy::{Keepalive, ListenerKind, OriginalSource, Sockets};
use culvert_testkit::certs::TestCa;

use super::*;

const FORWARD: &str =
    "forwards: [{listen: 127.0.0.1:9000, to: 192.0.2.2:80, identity: td/ns/a/sa/b}]\n";

/// The environment that runs ztunnel in one pod.
const DEDICATED: &str = "FAKE_CA=true XDS_ADDRESS= LOCAL_XDS_PATH=web.yaml PROXY_MODE=dedicated \
    PROXY_WORKLOAD_INFO=shop/web/account NODE_NAME=n PACKET_MARK=1337 ISTIO_META_DNS_CAPTURE=false \
    ZTUNNEL_WORKER_THREADS=2 IPV6_ENABLED=true";

/// Resolves a file, if there is one, and space-separated variables, of which the last wins.
fn plan(file: Option<&str>, variables: &str) -> Result<Plan, String> {
    let dir = tempfile::tempdir().unwrap();
    let config = file.map(|text| {
        let path = dir.path().join("culvert.yaml");
        std::fs::write(&path, text).unwrap();
        path
    });
    let mut env = Env::new(
        variables
            .split_whitespace()
            .map(|pair| pair.split_once('=').unwrap()),
    );
    resolve(
        Flags {
            config,
            cert_dir: Some("flag-certs".into()),
            ..Flags::default()
        },
        &mut env,
    )
    .map_err(|error| format!("{error:#}"))
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn listeners(plan: &Plan) -> Vec<String> {
    plan.listeners
        .iter()
        .map(|listener| format!("{} {}", listener.kind.name(), listener.address))
        .collect()
}

#[test]
fn a_file_with_every_key() {
    let file = "
version: 1
certDir: file-certs
policies: rules
workload: {name: web, namespace: shop, labels: {app: web, version: 1.10, canary: true}}
forwards:
  - {listen: localhost:0, to: 192.0.2.2:80, identity: spiffe://td/ns/a/sa/b}
  - {listen: localhost:0, to: '[fd00::2]:80', identity: td/ns/a/sa/c, hbone: '[fd00::2]:9'}
inbound:
  ports: [{port: 80, to: 127.0.0.1:8080, plaintext: 0.0.0.0:80}, 81]
admin: off
metrics: 0.0.0.0:15020
workers: 3
accessLog: false
drainDeadline: 1m
recordLayer: rustls
policy: {rootNamespace: root, pathNormalization: merge-slashes, jwksRefresh: 20m}
";
    let plan = plan(
        Some(file),
        "ZTUNNEL_WORKER_THREADS=7 CONNECTION_TERMINATION_DEADLINE=2s",
    )
    .unwrap();
    assert_eq!(
        listeners(&plan),
        [
            "forward 127.0.0.1:0",
            "forward 127.0.0.1:0",
            "inbound 0.0.0.0:15008",
            "plaintext 0.0.0.0:80"
        ]
    );
    let hops = plan
        .listeners
        .iter()
        .filter_map(|listener| match &listener.kind {
            ListenerKind::Forward(forward) => Some(forward.only_route()?.next_hop),
            _ => None,
        });
    assert_eq!(
        hops.collect::<Vec<_>>(),
        [address("192.0.2.2:15008"), address("[fd00::2]:9")]
    );
    assert_eq!(
        plan.sources.inbound_ports,
        InboundPorts::Listed([(80, Some(address("127.0.0.1:8080"))), (81, None)].into())
    );
    assert_eq!(
        plan.endpoints,
        Endpoints {
            metrics: Some(address("0.0.0.0:15020")),
            ..Endpoints::default()
        }
    );
    assert_eq!(
        (
            plan.workers,
            plan.drain_deadline.as_secs(),
            plan.reporting.access_log
        ),
        (3, 60, false)
    );
    assert_eq!(plan.tunnels.record_layer, RecordLayer::Rustls);
    assert_eq!(plan.sockets.original_source, OriginalSource::Off);

    assert!(
        matches!(&plan.sources.certificates, CertificateSource::Folder(dir) if dir == "flag-certs")
    );
    let policy = plan.sources.policy;
    assert!(
        policy
            .path
            .is_some_and(|path| path.is_absolute() && path.ends_with("rules"))
    );
    assert_eq!(
        policy.labels.values().collect::<Vec<_>>(),
        ["web", "true", "1.10"]
    );
    assert_eq!(
        (
            policy.root_namespace.as_deref(),
            policy.jwks_refresh.as_secs()
        ),
        (Some("root"), 1200)
    );
}

#[test]
fn a_bad_value_is_refused_with_its_line() {
    for (text, cause) in [
        ("worker: 2", "worker"),
        ("workers: -1", "workers"),
        ("policies:", "empty"),
        ("policies: ''", "empty"),
        ("admin: 0.0.0.0:15000", "127.0.0.1"),
        ("metrics: 15020", "IP:PORT"),
        ("drainDeadline: soon", "not a duration"),
        ("recordLayer: kernel", "rustls"),
        ("workload: {namespace: Shop}", "not a name"),
        ("inbound: {}", "no port"),
        ("inbound: {ports: [port: 0]}", "not a port"),
        ("inbound: {ports: [80, port: '80']}", "twice"),
        (
            "inbound: {ports: [{port: 80, to: 0.0.0.0:80}]}",
            "cannot be dialled",
        ),
        (
            "inbound: {listen: 0.0.0.0:9000, ports: [port: 80]}",
            "clashes",
        ),
        ("inbound: {ports: [port: 15008]}", "own inbound listener"),
        ("inbound: {ports: [port: 9000]}", "own forward listener"),
        (
            "inbound: {ports: [{port: 80, plaintext: 10.0.0.1:80}]}",
            "own plaintext listener",
        ),
        (
            "inbound: {ports: [{port: 80, to: localhost:15000}]}\nadmin: localhost:15000",
            "own admin listener",
        ),
    ] {
        let error = plan(Some(&format!("version: 1\n{FORWARD}{text}\n")), "").unwrap_err();
        assert!(
            error.contains("culvert.yaml:3:") && error.contains(cause),
            "{text}\n{error}"
        );
    }
}

#[test]
fn the_version_is_checked_before_anything_else() {
    for (text, cause) in [
        ("", "version: 1"),
        (FORWARD, "version: 1"),
        ("novel: 1\nversion: 2", "version \"2\" is unknown"),
        ("version: 1", "nothing to proxy"),
    ] {
        let error = plan(Some(text), "").unwrap_err();
        assert!(
            error.contains("culvert.yaml") && error.contains(cause),
            "{text}\n{error}"
        );
    }
}

#[test]
fn ztunnels_environment_gives_its_listeners() {
    let plan = plan(None, DEDICATED).unwrap();
    assert_eq!(
        listeners(&plan),
        [
            "outbound [::]:15001",
            "plaintext [::]:15006",
            "inbound [::]:15008"
        ]
    );
    let endpoints: Vec<_> = plan
        .endpoints
        .named()
        .map(|(_, address)| address.to_string())
        .collect();
    assert_eq!(endpoints, ["127.0.0.1:15000", "[::]:15020", "[::]:15021"]);
    let (MeshSource::Local(yaml), Some(info)) = (plan.sources.mesh, plan.sources.workload) else {
        panic!()
    };
    assert_eq!(yaml, LocalYaml::File("web.yaml".into()));
    assert_eq!(
        [info.namespace, info.name, info.service_account],
        ["shop", "web", "account"]
    );
    let period = Duration::from_secs(180);
    let keepalive = Some(Keepalive {
        time: period,
        interval: period,
        retries: 9,
    });
    assert_eq!(
        plan.sockets,
        Sockets {
            mark: Some(1337),
            reuse_port: false,
            keepalive,
            user_timeout: None,
            original_source: OriginalSource::Try
        }
    );
}

#[test]
fn istios_chart_gives_a_node_proxy() {
    let chart = "XDS_ADDRESS=http://istiod:15010 CA_ADDRESS=http://istiod:15010 NODE_NAME=n1";
    let with = |flags| {
        let variables = chart.split(' ').filter_map(|pair| pair.split_once('='));
        resolve(flags, &mut Env::new(variables))
    };
    let plan = with(Flags::default()).unwrap();
    assert_eq!(
        plan.agent.unwrap(),
        Path::new("/var/run/ztunnel/ztunnel.sock")
    );
    assert_eq!(plan.dns.as_ref().unwrap().domain, "cluster.local");
    assert_eq!(
        (plan.sockets.mark, plan.sockets.reuse_port),
        (Some(1337), true)
    );
    assert_eq!(plan.sources.node.as_deref(), Some("n1"));
    assert!(matches!(plan.sources.certificates, CertificateSource::Ca(ca) if ca.impersonate));
    // A pod's own 15020 is the application's.
    let (admin, status_ports) = (None, Vec::new());
    assert_eq!(
        plan.sources.inbound_ports,
        InboundPorts::All {
            admin,
            status_ports
        }
    );

    // One identity, or one set of labels, must not stand for every pod.
    let some = || Some("folder".into());
    for (flags, advice) in [
        (
            Flags {
                cert_dir: some(),
                ..Flags::default()
            },
            "CA_ADDRESS",
        ),
        (
            Flags {
                policies: some(),
                ..Flags::default()
            },
            "CULVERT_L7_POLICY",
        ),
    ] {
        assert!(with(flags).unwrap_err().to_string().contains(advice));
    }
}

#[test]
fn a_file_can_add_to_capture() {
    let file = "version: 1\nmetrics: off\nworkload: {labels: {app: web}}";
    let plan = plan(Some(file), &format!("{DEDICATED} IPV6_ENABLED=false")).unwrap();
    assert_eq!(listeners(&plan)[0], "outbound 0.0.0.0:15001");
    assert_eq!(plan.endpoints.metrics, None);
    assert_eq!(plan.sources.policy.labels["app"], "web");
}

#[test]
fn threads_and_deadlines_follow_ztunnels_rules() {
    let with = |variables| {
        plan(
            None,
            &format!("{DEDICATED} ZTUNNEL_WORKER_THREADS= {variables}"),
        )
        .unwrap()
    };
    for (variables, workers) in [
        ("ZTUNNEL_CPU_LIMIT=4", 2),
        ("ZTUNNEL_CPU_LIMIT=33", 9),
        ("ZTUNNEL_CPU_LIMIT=4 ZTUNNEL_RESOURCE_CPU_REQUEST=2500m", 3),
        ("ZTUNNEL_CPU_LIMIT=64 ZTUNNEL_RESOURCE_CPU_LIMIT=500m", 1),
        ("ZTUNNEL_CPU_LIMIT=6 ZTUNNEL_WORKER_THREADS=0", 6),
        ("ZTUNNEL_CPU_LIMIT=6 ZTUNNEL_WORKER_THREADS=40%", 3),
    ] {
        assert_eq!(with(variables).workers, workers, "{variables}");
    }
    for (variables, seconds) in [
        ("", 5),
        ("TERMINATION_GRACE_PERIOD_SECONDS=30", 25),
        ("TERMINATION_GRACE_PERIOD_SECONDS=10", 9),
        ("TERMINATION_GRACE_PERIOD_SECONDS=0", 1),
        (
            "TERMINATION_GRACE_PERIOD_SECONDS=30 CONNECTION_TERMINATION_DEADLINE=2m",
            120,
        ),
    ] {
        assert_eq!(
            with(variables).drain_deadline.as_secs(),
            seconds,
            "{variables}"
        );
    }
}

#[test]
fn a_bad_or_unsupported_variable_is_named() {
    for variable in [
        "XDS_ADDRESS=istiod:15012",
        "PROXY_MODE=node",
        "PROXY_MODE=",
        "ISTIO_META_DNS_CAPTURE=yes",
        "XDS_ON_DEMAND=true",
        "ENABLE_PROXY=false",
        "ISTIO_META_DNS_PROXY_ADDR=53",
        "COMPLIANCE_POLICY=strong",
        "PROXY_CONFIG=concurrency:2",
        "PROXY_WORKLOAD_INFO=web",
        "LOCAL_XDS=workloads:",
        "LOCAL_XDS_PATH=",
        "PACKET_MARK=-1",
        "ENABLE_ORIG_SRC=maybe",
        "HTTP2_FRAME_SIZE=100",
        "HTTP2_STREAM_WINDOW_SIZE=2147483648",
        "POOL_MAX_STREAMS_PER_CONNECTION=0",
        "KEEPALIVE_TIME=10ms",
        "ZTUNNEL_WORKER_THREADS=NaN%",
        "ISTIO_METAJSON_LABELS=app",
    ] {
        let error = plan(None, &format!("{DEDICATED} {variable}")).unwrap_err();
        assert!(
            error.contains(variable.split('=').next().unwrap()),
            "{variable}: {error}"
        );
    }
    assert!(
        plan(Some(&format!("version: 1\n{FORWARD}")), DEDICATED)
            .unwrap_err()
            .contains("remove one")
    );
}

#[test]
fn the_examples_load_and_let_in_only_the_client() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/examples");
    let certs = tempfile::tempdir().unwrap();
    TestCa::new().write_dir("cluster.local/ns/default/sa/server", &certs);
    let load = |config: Option<&str>, variables: &[(&str, &str)]| {
        let config = config.map(|name| examples.join(name));
        let flags = Flags {
            config,
            cert_dir: Some(certs.path().into()),
            ..Flags::default()
        };
        let plan = resolve(flags, &mut Env::new(variables.iter().copied())).unwrap();
        let snapshot = Control::load(plan.sources.clone())
            .unwrap()
            .receivers()
            .unwrap()
            .snapshot
            .borrow()
            .clone();
        (plan, snapshot)
    };
    assert_eq!(
        listeners(&load(Some("forward/client.yaml"), &[]).0),
        ["forward 127.0.0.1:9000"]
    );

    let mesh = examples.join("capture/mesh.yaml");
    let capture = [
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", "default/server/server"),
        ("LOCAL_XDS_PATH", mesh.to_str().unwrap()),
    ];
    for (_, snapshot) in [load(Some("forward/server.yaml"), &[]), load(None, &capture)] {
        let (policy, scratch) = (snapshot.policy(), &mut Scratch::new());
        // Whether an HTTP request gets in, and whether other bytes do.
        let allowed = ["client", "other"].map(|account| {
            let connection = Connection::new([192, 0, 2, 1].into(), address("192.0.2.2:80"))
                .with_principal(&format!("cluster.local/ns/default/sa/{account}"));
            let verdicts = match policy.admit(&connection, scratch) {
                Admission::Decided(verdict) => [verdict; 2],
                Admission::Inspect => {
                    let request = http::Request::get("http://server/").body(()).unwrap();
                    let head = &mut request.into();
                    [
                        policy.check_http(&connection, head, SystemTime::now(), scratch),
                        policy.check_tcp(&connection, scratch),
                    ]
                }
            };
            verdicts.map(|verdict| verdict.is_allowed())
        });
        // A DENY on paths closes its port to other protocols.
        assert_eq!(allowed, [[true, !policy.inspects(80)], [false, false]]);
    }
}

/// The other samples start the real proxy, but this one needs capture's fixed ports.
#[test]
fn the_sidecars_sample_of_version_1_is_read() {
    let sample = include_str!("../../tests/samples/v1/sidecar.yaml");
    let plan = plan(Some(sample), DEDICATED).unwrap();
    let egress = &plan.sources.egress;
    assert_eq!((egress.registry_only, egress.gateways.len()), (true, 2));
    assert_eq!(plan.name_servers, [address("127.0.0.1:1")]);
}

#[test]
fn a_proxy_config_gives_defaults_that_variables_override() {
    let config = r#"PROXY_CONFIG={"proxyAdminPort":1,"statsPort":2,"concurrency":7,"tracing":{},"proxyMetadata":{"ISTIO_META_DNS_CAPTURE":"false","DNS_PROXY_ADDR":"localhost:53"}}"#;
    let common = DEDICATED.replace("ISTIO_META_DNS_CAPTURE=false", "");
    let plain = plan(None, &format!("{common} {config} ZTUNNEL_WORKER_THREADS=")).unwrap();
    let ports = Vec::from_iter(plain.endpoints.named().map(|(_, address)| address.port()));
    assert_eq!((ports, plain.workers), (vec![1, 2, 15021], 7));
    assert!(plain.dns.is_none());

    let variables = format!("{common} {config} ISTIO_META_DNS_CAPTURE=true ENABLE_PROXY=false");
    let overridden = plan(None, &variables).unwrap();
    assert!(overridden.workers == 2 && overridden.listeners.is_empty());
    let addresses = overridden.dns.unwrap().addresses;
    assert_eq!(format!("{addresses:?}"), "[127.0.0.1:53, [::1]:53]");
}

#[test]
fn in_a_pod_istiod_has_its_usual_address_unless_that_is_set_empty() {
    let variables = [("KUBERNETES_SERVICE_HOST", "10.96.0.1"), ("CA_ADDRESS", "")];
    let mut env = Env::new(variables);
    super::istiod::set_defaults(&mut env, None).unwrap();
    let usual = Some("istiod.istio-system.svc:15012");
    assert_eq!(env.text("XDS_ADDRESS").unwrap(), usual);
    assert_eq!(env.text("CA_ADDRESS").unwrap(), None);
}
