use culvert_mesh::{HboneTarget, InboundPorts, Snapshot, Workload};
use culvert_policy::{Engine, Options, Resources};
use culvert_testkit::certs::id;

use super::*;
use crate::metrics::series::{MAX_LABEL_SETS, MAX_WILDCARD_SETS};

const API: &str = "cluster.local/ns/shop/sa/api";

fn telemetry() -> Telemetry {
    let reporting = Reporting {
        access_log: true,
        http_access_log: false,
        http_metrics: false,
    };
    Telemetry::new(reporting).unwrap()
}

/// The workload `web` at 10.0.0.1, which knows `api` at 10.0.0.2.
fn snapshot() -> View {
    let web = Arc::new(Workload::new("web", id("cluster.local/ns/shop/sa/web")));
    let api = Arc::new(Workload {
        uid: "api".into(),
        addresses: vec![[10, 0, 0, 2].into()],
        ..Workload::new("api", id(API))
    });
    let policy = Engine::compile(
        &Resources::empty(&Options::default()),
        &[],
        &Default::default(),
    );
    let mut registry = culvert_mesh::Registry::default();
    registry.insert_workload(api);
    registry.insert_workload(web.clone());
    let inbound_ports = InboundPorts::Listed([(80, None)].into());
    View::new(
        registry.into(),
        Snapshot::new(web, inbound_ports.into(), policy).into(),
    )
}

fn from_api_address(
    telemetry: &Telemetry,
    snapshot: &View,
    peer: Option<&str>,
    baggage: &str,
) -> ConnectionLog {
    let (source, destination) = (
        "10.0.0.2:5000".parse().unwrap(),
        "10.0.0.1:80".parse().unwrap(),
    );
    let inbound = snapshot.inbound_plaintext(destination).unwrap();
    telemetry.inbound(
        snapshot,
        (ClientAddr(source), destination),
        &inbound,
        peer.map(id).as_ref(),
        (Some(baggage.as_bytes()), false),
    )
}

fn render(telemetry: &Telemetry) -> String {
    telemetry.scrape(4096).unwrap().collect()
}

/// The value of each series called `name` that has all of `labels`.
fn values(telemetry: &Telemetry, name: &str, labels: &[&str]) -> Vec<u64> {
    let text = render(telemetry);
    let lines = text
        .lines()
        .filter(|line| line.starts_with(name) && labels.iter().all(|label| line.contains(label)));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn an_outbound_connection_has_istios_labels_and_counts_as_it_flows() {
    let (telemetry, snapshot) = (telemetry(), snapshot());
    let authority = "10.0.0.3:80".parse().unwrap();
    let tunnel = Some(HboneTarget {
        authority,
        identities: Arc::new([id(API)]),
    });
    let route = Route {
        next_hop: authority,
        tunnel,
        inner: None,
        workload: None,
        service: None,
        external: None,
    };
    let baggage = b"k8s.deployment.name=api-v2,service.name=api,service.version=v2,cloud.region=eu";
    let log = telemetry.outbound(
        &snapshot,
        ClientAddr(authority),
        OrigDstAddr(authority),
        &route,
        (Some(baggage), None),
        Instant::now(),
    );
    log.add_received(3);
    log.add_sent(40);

    let wanted = "istio_tcp_sent_bytes_total{reporter=source,source_workload=web,source_workload_namespace=shop,\
        source_canonical_service=unknown,source_canonical_revision=unknown,\
        source_principal=spiffe://cluster.local/ns/shop/sa/web,source_app=unknown,source_version=unknown,\
        source_cluster=unknown,source_region=unknown,source_zone=unknown,destination_workload=api-v2,\
        destination_workload_namespace=shop,destination_canonical_service=api,destination_canonical_revision=v2,\
        destination_principal=spiffe://cluster.local/ns/shop/sa/api,destination_app=api,destination_version=v2,\
        destination_cluster=unknown,destination_region=eu,destination_zone=unknown,destination_service=unknown,\
        destination_service_name=unknown,destination_service_namespace=unknown,request_protocol=tcp,\
        response_flags=-,connection_security_policy=mutual_tls} 40";
    let text = render(&telemetry).replace('"', "");
    assert!(text.lines().any(|line| line == wanted), "{text}");
    assert_eq!(
        values(&telemetry, "istio_tcp_received_bytes_total", &[]),
        [3]
    );
    assert_eq!(
        values(&telemetry, "istio_tcp_connections_closed_total", &[]),
        [0]
    );
    drop(log);
    assert_eq!(
        values(&telemetry, "istio_tcp_connections_closed_total", &[]),
        [1]
    );
}

#[test]
fn a_flow_closes_once_under_its_flag() {
    let (telemetry, snapshot) = (telemetry(), snapshot());
    from_api_address(&telemetry, &snapshot, Some(API), "")
        .close(ResponseFlag::Deny, Some(&"denied"));
    assert_eq!(
        values(&telemetry, "istio_tcp_connections_opened_total", &[]),
        [1]
    );
    assert_eq!(
        values(
            &telemetry,
            "istio_tcp_connections_closed_total",
            &["flags=\"-\""]
        ),
        [0]
    );
    assert_eq!(
        values(
            &telemetry,
            "istio_tcp_connections_closed_total",
            &["flags=\"DENY\""]
        ),
        [1]
    );
    assert_eq!(
        values(
            &telemetry,
            "istio_tcp_connections_failed_total",
            &["flags=\"DENY\""]
        ),
        [1]
    );
}

#[test]
fn an_address_names_a_caller_but_never_gives_it_a_principal() {
    let (telemetry, snapshot) = (telemetry(), snapshot());
    for peer in [None, Some(API), Some("cluster.local/ns/lab/sa/x")] {
        from_api_address(&telemetry, &snapshot, peer, "k8s.pod.name=claimed");
    }
    for (workload, principal) in [
        ("api", "unknown"),
        ("api", &format!("spiffe://{API}")),
        ("claimed", "spiffe://cluster.local/ns/lab/sa/x"),
    ] {
        let labels = [
            format!("source_workload=\"{workload}\""),
            format!("source_principal=\"{principal}\""),
        ];
        assert_eq!(
            values(
                &telemetry,
                "istio_tcp_connections_opened_total",
                &[&labels[0], &labels[1]]
            ),
            [1],
            "{labels:?}"
        );
    }
}

/// Has the service account `name` call once under each of `count` workload names.
fn claim(telemetry: &Telemetry, view: &View, name: &str, count: usize) {
    let peer = format!("cluster.local/ns/lab/sa/{name}");
    for index in 0..count {
        from_api_address(
            telemetry,
            view,
            Some(&peer),
            &format!("k8s.pod.name=p{index}"),
        );
    }
}

#[test]
fn baggage_cannot_grow_the_table_without_end_and_totals_stay_right() {
    let (telemetry, view) = (telemetry(), snapshot());
    for index in 0..200 {
        claim(&telemetry, &view, &format!("x{index}"), 100);
    }
    let all = telemetry.counters.all();
    assert_eq!(all.len(), MAX_LABEL_SETS + 1);
    let opened = all.iter().map(|series| series.opened.load(Relaxed));
    assert_eq!(opened.sum::<u64>(), 20_000);
}

#[test]
fn an_identity_gets_its_share_back_when_its_series_expire() {
    let (telemetry, view) = (telemetry(), snapshot());
    for round in 1..=2 {
        claim(&telemetry, &view, "x", 1010);
        assert_eq!(telemetry.counters.all().len(), 1001);
        assert_eq!(telemetry.counters.overflowed.load(Relaxed), 10 * round);
        telemetry.counters.sweep(view.registry(), 0);
    }
}

#[test]
fn a_plaintext_callers_baggage_makes_no_label_set() {
    let (telemetry, view) = (telemetry(), snapshot());
    for name in ["a", "b"] {
        from_api_address(&telemetry, &view, None, &format!("k8s.pod.name={name}"));
    }
    assert_eq!(telemetry.counters.all().len(), 1);
}

#[test]
fn every_early_failure_is_counted_though_few_are_logged() {
    let (telemetry, address) = (telemetry(), "10.0.0.1:1".parse().unwrap());
    for _ in 0..100 {
        telemetry.failed(
            Reporter::Destination,
            (ClientAddr(address), OrigDstAddr(address)),
            ResponseFlag::TlsFailure,
            &"no certificate",
        );
    }
    assert_eq!(
        values(
            &telemetry,
            "culvert_early_failures_total",
            &["destination", "TLS_FAILURE"]
        ),
        [100]
    );
}

#[test]
fn a_departed_workloads_series_expires_once_it_has_lain_idle() {
    let (telemetry, view) = (telemetry(), snapshot());
    let series_after = |sweeps, mesh: &culvert_mesh::Registry| {
        (0..sweeps).for_each(|_| telemetry.counters.sweep(mesh, 2));
        values(&telemetry, "istio_tcp_connections_opened_total", &[]).len()
    };
    let mut without_api = view.registry().clone();
    without_api.remove("api");

    drop(from_api_address(&telemetry, &view, Some(API), ""));
    assert_eq!(series_after(9, view.registry()), 1);
    let open = from_api_address(&telemetry, &view, Some(API), "");
    assert_eq!(series_after(9, &without_api), 1);
    drop(open);
    assert_eq!(series_after(2, &without_api), 1);
    assert_eq!(series_after(1, &without_api), 0);
}

#[test]
fn names_under_a_wildcard_are_bounded_for_each_caller_and_in_all() {
    let (telemetry, view) = (telemetry(), snapshot());
    let service = |hostname: String| {
        Arc::new(ServiceName {
            name: "any".into(),
            namespace: "shop".into(),
            hostname,
        })
    };
    let address = "192.0.2.1:443".parse().unwrap();
    let call = |caller: &str, n: usize| {
        let inbound = InboundRoute {
            destination: address,
            application: address,
            proxy_protocol: None,
            authority: None,
            service: None,
            external: Some(ExternalHost {
                service: service(format!("{n}.test")),
                wildcard: Some(service("*.test".into())),
                resolved: None,
            }),
        };
        let caller = id(&format!("cluster.local/ns/shop/sa/{caller}"));
        telemetry.inbound(
            &view,
            (ClientAddr(address), address),
            &inbound,
            Some(&caller),
            (None, false),
        );
    };
    let opened = |labels| values(&telemetry, "istio_tcp_connections_opened_total", labels);
    (0..MAX_WILDCARD_SETS).for_each(|n| call("greedy", n));
    assert_eq!(opened(&[r#"destination_service="0.test""#]), [1]);
    assert_eq!(opened(&[r#"destination_service="*.test""#]), [500]);
    call("modest", 999);
    assert_eq!(opened(&[r#"destination_service="999.test""#]), [1]);

    for caller in 0..20 {
        (0..300).for_each(|n| call(&format!("c{caller}"), n));
    }
    let folded = opened(&[r#"destination_service="*.test""#]);
    assert_eq!(opened(&[]).len() - folded.len(), MAX_WILDCARD_SETS);
}
