use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use culvert_mesh::{Registry, Workload};
use culvert_proto::stats::RequestStats;
use culvert_testkit::certs::id;

use super::labels::Outcome;
use super::table::{Handle, MAX_LABEL_SETS};
use super::{RequestCounters, RequestScrape};
use crate::metrics::series::{Labels, PeerLabels, Reporter};

fn workload(name: &str) -> Workload {
    Workload {
        uid: name.into(),
        ..Workload::new(name, id(&format!("cluster.local/ns/shop/sa/{name}")))
    }
}

fn between(source: &str, destination: &str) -> Labels {
    Labels {
        reporter: Reporter::Destination,
        mutual_tls: true,
        source: PeerLabels::of(&workload(source)),
        destination: PeerLabels::of(&workload(destination)),
        service: None,
        wildcard: None,
    }
}

/// Counts a request of `bytes` that took `micros`.
fn record(to: &RequestCounters, labels: &Labels, status: u16, bytes: u64, micros: u64) -> Handle {
    let stats = RequestStats {
        status,
        request_bytes: bytes,
        ..RequestStats::new(Instant::now())
    };
    let handle = to.handle(labels, Outcome::of(&stats));
    handle.counts.record(&stats, Duration::from_micros(micros));
    handle
}

fn render(counters: &RequestCounters) -> String {
    let mut text = String::new();
    RequestScrape::new(counters).fill(&mut text, usize::MAX);
    text
}

/// The requests of the series that have all of `labels`.
fn requests(counters: &RequestCounters, labels: &[&str]) -> u64 {
    let all = counters.totals().into_iter();
    let matching = all.filter(|(text, _)| labels.iter().all(|it| text.contains(it)));
    matching.map(|(_, totals)| totals[0].count()).sum()
}

#[test]
fn a_label_set_is_67_lines_with_istios_labels_and_envoys_buckets() {
    let (counters, labels) = (RequestCounters::default(), between("web", "api"));
    assert_eq!(render(&counters), "");
    record(&counters, &labels, 200, 100, 500);
    // Another worker, and a zone that these labels do not have, make no other series.
    let mut in_zone = labels.clone();
    let fields = culvert_mesh::MetadataFields {
        zone: "a",
        ..labels.source.fields()
    };
    in_zone.source.metadata = Some(culvert_mesh::WorkloadMetadata::new(fields));
    thread::scope(|scope| drop(scope.spawn(|| record(&counters, &in_zone, 200, u64::MAX, 501))));

    let text = render(&counters);
    let expected = "reporter=\"destination\",source_workload=\"web\",source_workload_namespace=\"shop\",\
        source_canonical_service=\"unknown\",source_canonical_revision=\"latest\",\
        source_principal=\"spiffe://cluster.local/ns/shop/sa/web\",source_app=\"unknown\",\
        source_version=\"unknown\",source_cluster=\"unknown\",destination_workload=\"api\",\
        destination_workload_namespace=\"shop\",destination_canonical_service=\"unknown\",\
        destination_canonical_revision=\"latest\",\
        destination_principal=\"spiffe://cluster.local/ns/shop/sa/api\",destination_app=\"unknown\",\
        destination_version=\"unknown\",destination_cluster=\"unknown\",destination_service=\"unknown\",\
        destination_service_name=\"unknown\",destination_service_namespace=\"shop\",\
        request_protocol=\"http\",response_code=\"200\",grpc_response_status=\"\",response_flags=\"-\",\
        connection_security_policy=\"mutual_tls\"";
    assert_eq!(text.matches(expected).count(), 67);
    let text = text.replace(expected, "");
    for line in [
        "istio_requests_total{} 2",
        "istio_request_duration_milliseconds_bucket{,le=\"0.5\"} 1",
        "istio_request_duration_milliseconds_bucket{,le=\"1\"} 2",
        "istio_request_duration_milliseconds_sum{} 1.001",
        "istio_request_bytes_bucket{,le=\"50\"} 0",
        "istio_request_bytes_bucket{,le=\"100\"} 1",
        "istio_request_bytes_bucket{,le=\"3600000\"} 1",
        "istio_request_bytes_bucket{,le=\"+Inf\"} 2",
        "istio_response_bytes_count{} 2",
        "# TYPE istio_response_bytes histogram",
    ] {
        assert!(text.lines().any(|it| it == line), "{line} in {text}");
    }
}

#[test]
fn a_scrape_is_the_same_in_any_chunks_and_shows_one_moment() {
    let (counters, labels) = (RequestCounters::default(), between("web", "api"));
    for status in 200..210 {
        record(&counters, &labels, status, 1, 1);
    }
    let (whole, mut scrape) = (render(&counters), RequestScrape::new(&counters));
    record(&counters, &labels, 200, 1, 1);
    let chunks = Vec::from_iter(std::iter::from_fn(|| {
        let mut chunk = String::new();
        scrape.fill(&mut chunk, 4096);
        (!chunk.is_empty()).then_some(chunk)
    }));
    assert!(chunks.iter().all(|chunk| chunk.len() < 32 * 1024));
    assert_eq!(chunks.concat(), whole);
}

#[test]
fn neither_a_caller_nor_an_application_can_take_the_labels_of_others() {
    let counters = RequestCounters::default();
    let mut claims = between("liar", "api");
    for number in 0..1500 {
        let baggage = format!("k8s.pod.name=p{number}");
        claims.source = PeerLabels::described(Some(baggage.as_bytes()), &workload("liar").identity);
        let handle = record(&counters, &claims, 200, 1, 1);
        assert_eq!(handle.is_overflow, number >= 1000);
    }
    let api = r#"destination_workload="api""#;
    assert_eq!(requests(&counters, &[api]), 1500);

    for caller in 0..20 {
        let labels = between(&format!("caller-{caller}"), "chatty");
        for status in 200..600 {
            record(&counters, &labels, status, 1, 1);
        }
    }
    assert!(counters.totals().len() < MAX_LABEL_SETS);
    assert_eq!(requests(&counters, &[]), 1500 + 8000);
    assert_eq!(requests(&counters, &[r#"response_code="5"#]), 2000);
    assert!(!record(&counters, &between("web", "api"), 200, 1, 1).is_overflow);
}

#[test]
fn a_series_expires_once_nothing_holds_it_and_its_workload_has_gone() {
    let (counters, mut mesh) = (RequestCounters::default(), Registry::default());
    for name in ["web", "api"] {
        mesh.insert_workload(Arc::new(workload(name)));
    }
    record(&counters, &between("web", "api"), 200, 1, 1);
    let held = record(&counters, &between("gone", "api"), 200, 1, 1);
    let after = |sweeps| {
        (0..sweeps).for_each(|_| counters.sweep(&mesh, 2));
        counters.totals().len()
    };
    assert_eq!(after(5), 2);
    drop(held);
    assert_eq!((after(2), after(1), after(5)), (2, 1, 1));

    // A crowded table lets go of listed workloads' series too.
    for (source, destination) in [
        ("web", "api"),
        ("api", "web"),
        ("web", "web"),
        ("api", "api"),
    ] {
        for status in 100..700 {
            record(&counters, &between(source, destination), status, 1, 1);
        }
    }
    assert!(after(2) > MAX_LABEL_SETS / 3);
    assert_eq!(after(5), MAX_LABEL_SETS / 3);
}
