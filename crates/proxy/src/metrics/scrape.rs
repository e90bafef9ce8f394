//! One scrape, in Prometheus's text format.
//!
//! Traffic can take tens of megabytes to print. So its counts are read at one moment, and their
//! lines are made only as they are asked for.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::exposition::{Family, write_label};
use super::requests::RequestScrape;
use super::series::{Labels, PeerLabels, ResponseFlag, Series};

/// The count of a label set under a flag, if it has such a series.
type Value = fn(&Counts, ResponseFlag) -> Option<u64>;

const TRAFFIC: [(Family, Value); 5] = [
    (
        (
            "istio_tcp_connections_closed_total",
            "TCP connections closed.",
        ),
        |it, flag| Some(it.closed[flag as usize]).filter(|&n| flag == ResponseFlag::None || n > 0),
    ),
    (
        (
            "istio_tcp_connections_failed_total",
            "TCP connections closed with a response flag.",
        ),
        |it, flag| Some(it.closed[flag as usize]).filter(|&n| flag != ResponseFlag::None && n > 0),
    ),
    (
        (
            "istio_tcp_connections_opened_total",
            "TCP connections opened.",
        ),
        |it, flag| (flag == ResponseFlag::None).then_some(it.opened),
    ),
    (
        (
            "istio_tcp_received_bytes_total",
            "Bytes from clients to servers.",
        ),
        |it, flag| (flag == ResponseFlag::None).then_some(it.received),
    ),
    (
        (
            "istio_tcp_sent_bytes_total",
            "Bytes from servers to clients.",
        ),
        |it, flag| (flag == ResponseFlag::None).then_some(it.sent),
    ),
];

struct Counts {
    series: Arc<Series>,
    closed: [u64; ResponseFlag::ALL.len()],
    opened: u64,
    sent: u64,
    received: u64,
}

/// Gives the text in chunks of whole lines.
pub struct Scrape {
    /// The text of every other metric.
    start: String,
    traffic: Vec<Counts>,
    requests: RequestScrape,
    chunk_size: usize,
    /// How many pairs of a family and a label set have been printed.
    position: usize,
    /// The last family whose heading has been printed.
    family: &'static str,
}

impl Scrape {
    pub(super) fn new(
        start: String,
        traffic: Vec<Arc<Series>>,
        requests: RequestScrape,
        chunk_size: usize,
    ) -> Self {
        let read = |series: Arc<Series>| {
            let (mut sent, mut received) = (0, 0);
            series.bytes.for_each(|it| {
                sent += it.sent.get();
                received += it.received.get();
            });
            Counts {
                // Read before `opened`, so that a scrape never shows more closed than opened.
                closed: series.closed.each_ref().map(|count| count.load(Relaxed)),
                opened: series.opened.load(Relaxed),
                sent,
                received,
                series,
            }
        };
        Self {
            start,
            traffic: traffic.into_iter().map(read).collect(),
            requests,
            chunk_size,
            position: 0,
            family: "",
        }
    }
}

impl Iterator for Scrape {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let (mut out, sets) = (std::mem::take(&mut self.start), self.traffic.len());
        while out.len() < self.chunk_size && self.position < TRAFFIC.len() * sets {
            let ((name, help), value) = TRAFFIC[self.position / sets];
            let counts = &self.traffic[self.position % sets];
            self.position += 1;
            for flag in ResponseFlag::ALL {
                let Some(value) = value(counts, flag) else {
                    continue;
                };
                if std::mem::replace(&mut self.family, name) != name {
                    let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} counter");
                }
                out.push_str(name);
                write_labels(&mut out, &counts.series.labels, flag);
                let _ = writeln!(out, " {value}");
            }
        }
        self.requests.fill(&mut out, self.chunk_size);
        (!out.is_empty()).then_some(out)
    }
}

fn write_labels(out: &mut String, labels: &Labels, flag: ResponseFlag) {
    write_label(out, "{", "reporter", labels.reporter.label());
    write_side(out, ",source_", &labels.source);
    write_side(out, ",destination_", &labels.destination);
    let [hostname, name, namespace] =
        (labels.service.as_deref()).map_or([""; 3], |it| [&it.hostname, &it.name, &it.namespace]);
    let security = if labels.mutual_tls { "mutual_tls" } else { "" };
    for (name, value) in [
        ("destination_service", hostname),
        ("destination_service_name", name),
        ("destination_service_namespace", namespace),
        ("request_protocol", "tcp"),
        ("response_flags", flag.label()),
        ("connection_security_policy", security),
    ] {
        write_label(out, ",", name, value);
    }
    out.push('}');
}

fn write_side(out: &mut String, prefix: &str, side: &PeerLabels) {
    let fields = side.fields();
    let principal = side.principal.as_ref().map_or("", |id| id.as_str());
    for (name, value) in [
        ("workload", fields.workload),
        ("workload_namespace", fields.namespace),
        ("canonical_service", fields.app),
        ("canonical_revision", fields.version),
        ("principal", principal),
        ("app", fields.app),
        ("version", fields.version),
        ("cluster", fields.cluster),
        ("region", fields.region),
        ("zone", fields.zone),
    ] {
        write_label(out, prefix, name, value);
    }
}
