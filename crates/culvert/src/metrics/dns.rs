//! The DNS proxy's metrics.

use std::collections::HashMap;

use culvert_dns::Resolver;
use culvert_dns::message::Transport;
use culvert_dns::metrics::{Counts, DURATION_BUCKETS};
use culvert_proxy::metrics::{Family, Samples, pairs};

const REQUESTS: Family = ("istio_dns_requests_total", "DNS queries received.");
const FORWARDED: Family = (
    "istio_dns_upstream_requests_total",
    "DNS queries sent upstream.",
);
const FAILED: Family = (
    "istio_dns_upstream_failures_total",
    "Forwarded DNS queries that no server replied to.",
);
const WAITED: Family = (
    "culvert_dns_upstream_seconds_total",
    "Time spent waiting for upstream DNS servers.",
);
const SHED: Family = (
    "culvert_dns_shed_total",
    "DNS queries that failed because their pod had too many waiting.",
);

const DURATION: Family = (
    "istio_dns_upstream_request_duration_seconds",
    "How long upstream DNS servers took.",
);
const CACHE_HITS: Family = (
    "culvert_dns_cache_hits_total",
    "DNS queries that were answered with an earlier reply from upstream.",
);

pub(super) fn collect(resolver: &Resolver, out: &mut Samples) {
    let all = resolver.counts();
    // Workloads that differ only in what is not printed share a series.
    let mut series = HashMap::<_, Counts>::new();
    for (labels, counts) in &all {
        let source = labels
            .source
            .as_ref()
            .map(|it| it.fields())
            .unwrap_or_default();
        let protocol = match labels.transport {
            Transport::Udp => "udp",
            Transport::Tcp => "tcp",
        };
        let known = |value| {
            Some(value)
                .filter(|it: &&str| !it.is_empty())
                .unwrap_or("unknown")
        };
        let key = [
            ("request_query_type", labels.query_type),
            ("request_protocol", protocol),
            ("source_canonical_service", known(source.app)),
            ("source_canonical_revision", known(source.version)),
        ];
        series.entry(key).or_default().add(counts);
    }
    for (&labels, counts) in &series {
        for (family, total) in [
            (REQUESTS, counts.requests),
            (FORWARDED, counts.forwarded),
            (FAILED, counts.forward_failures),
        ] {
            out.add(family, pairs(labels), total as f64);
        }
        if counts.forwarded > 0 {
            let buckets = (&DURATION_BUCKETS[..], &counts.forwarded_by_duration[..]);
            out.add_histogram(
                DURATION,
                pairs(labels),
                buckets,
                counts.forward_time.as_secs_f64(),
            );
        }
    }
    out.add(WAITED, Vec::new(), resolver.waited().as_secs_f64());
    out.add(SHED, Vec::new(), resolver.shed() as f64);
    out.add(CACHE_HITS, Vec::new(), resolver.cache_hits() as f64);
}
