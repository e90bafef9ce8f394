//! What becomes of one query, whichever way it came.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io};

use culvert_mesh::{Awaited, Family};
use domain::base::Rtype;
use domain::base::iana::Rcode;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use crate::lookup::lookup;
use crate::message::{Answer, Query};
use crate::{PodContext, upstream};

/// As many as the C library reads.
const MAX_UPSTREAMS: usize = 3;

/// How long a new pod's queries wait for the control plane to describe it. Clients take SERVFAIL as
/// final, and ask again after 5 s of silence.
const POD_WAIT: Duration = Duration::from_secs(5);
const POD_POLL: Duration = Duration::from_millis(20);

/// The least time between two warnings, which any pod can provoke.
const WARNING_PAUSE: Duration = Duration::from_secs(30);

/// What all of a proxy's pods share: the cluster's domain, the upstream servers, and the counters.
#[derive(Debug)]
pub struct Resolver {
    cluster_domain: String,
    upstreams: Vec<SocketAddr>,
    offers_ipv6: bool,
    last_warning: Mutex<Option<Instant>>,
    counters: Stats<AtomicU64>,
}

/// Totals since the start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats<T = u64> {
    /// Queries received.
    pub requests: T,
    /// Queries sent upstream.
    pub forwarded: T,
    /// Forwarded queries that no server replied to.
    pub forward_failures: T,
    /// The time spent waiting for upstream servers.
    pub forward_microseconds: T,
    /// Queries that failed because their pod had too many waiting.
    pub shed: T,
}

impl Resolver {
    /// Forwards to the name servers of a `resolv.conf`.
    pub fn new(cluster_domain: &str, resolv_conf: &Path) -> io::Result<Self> {
        let path = resolv_conf.display();
        let text = fs::read(resolv_conf).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read {path}: {error}"))
        })?;
        let upstreams = name_servers(&String::from_utf8_lossy(&text));
        if upstreams.is_empty() {
            warn!(target: "dns", %path, "no usable nameserver line; only the mesh's names will resolve");
        }
        Ok(Self::with_upstreams(cluster_domain, upstreams))
    }

    /// Forwards to `upstreams`, which are tried in order.
    pub fn with_upstreams(cluster_domain: &str, upstreams: Vec<SocketAddr>) -> Self {
        Self {
            cluster_domain: cluster_domain.trim_matches('.').to_ascii_lowercase(),
            upstreams,
            offers_ipv6: true,
            last_warning: Mutex::default(),
            counters: Stats::default(),
        }
    }

    /// Gives out no IPv6 address of a service, for a proxy that does not listen on IPv6.
    pub fn without_ipv6(self) -> Self {
        Self {
            offers_ipv6: false,
            ..self
        }
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        let counters = &self.counters;
        Stats {
            requests: counters.requests.load(Relaxed),
            forwarded: counters.forwarded.load(Relaxed),
            forward_failures: counters.forward_failures.load(Relaxed),
            forward_microseconds: counters.forward_microseconds.load(Relaxed),
            shed: counters.shed.load(Relaxed),
        }
    }

    /// The reply, after whatever wait it takes.
    pub(crate) async fn resolve(&self, context: &dyn PodContext, query: &Query<'_>) -> Vec<u8> {
        self.counters.requests.fetch_add(1, Relaxed);
        let start = Instant::now();
        loop {
            match self.consult(context, query) {
                Step::Reply(reply) => return reply,
                Step::Forward => return self.forward(context, query).await,
                Step::Observe(name, family) => {
                    let reply = self.forward(context, query).await;
                    let kind = match family {
                        Family::V4 => Rtype::A,
                        Family::V6 => Rtype::AAAA,
                    };
                    if let Some((hosts, answer)) = context.hosts().zip(Answer::read(&reply, kind)) {
                        hosts.observe(&name, &answer.addresses, answer.ttl);
                    }
                    return reply;
                }
                Step::Wait if start.elapsed() < POD_WAIT => sleep(POD_POLL).await,
                Step::Wait => {
                    debug!(target: "dns", "the control plane has not described the asking pod");
                    return query.failure(Rcode::SERVFAIL);
                }
            }
        }
    }

    /// The reply when there is no room to wait. The mesh's own names need none.
    pub(crate) fn resolve_now(&self, context: &dyn PodContext, query: &Query<'_>) -> Vec<u8> {
        self.counters.requests.fetch_add(1, Relaxed);
        if let Step::Reply(reply) = self.consult(context, query) {
            return reply;
        }
        self.counters.shed.fetch_add(1, Relaxed);
        query.failure(Rcode::SERVFAIL)
    }

    fn consult(&self, context: &dyn PodContext, query: &Query<'_>) -> Step {
        if query.is_transfer() {
            return Step::Reply(query.failure(Rcode::REFUSED));
        }
        let Some((name, family)) = query.address_question() else {
            return Step::Forward;
        };
        // Upstream would give a ServiceEntry's real address, which leads around its waypoint.
        let view = context.view();
        let Some(view) = view.filter(|view| view.awaited() != Some(&Awaited::Workload)) else {
            return Step::Wait;
        };
        let Some(mut found) = lookup(&view, &self.cluster_domain, &name, family) else {
            debug!(target: "dns", pod = view.local().name, ?name, ?family, "forwarding");
            return match view.egress().table().looks_up(&name) {
                true => Step::Observe(name, family),
                false => Step::Forward,
            };
        };
        if family == Family::V6 && !self.offers_ipv6 {
            found.addresses.clear();
        }
        let records = found.addresses.len();
        debug!(target: "dns", pod = view.local().name, ?name, ?family, records, "answered");
        Step::Reply(query.answer(&found))
    }

    async fn forward(&self, context: &dyn PodContext, query: &Query<'_>) -> Vec<u8> {
        let (counters, start) = (&self.counters, Instant::now());
        counters.forwarded.fetch_add(1, Relaxed);
        let outcome = upstream::ask(context, &self.upstreams, query).await;
        let waited = start.elapsed().as_micros() as u64;
        counters.forward_microseconds.fetch_add(waited, Relaxed);
        outcome.unwrap_or_else(|error| {
            let failures = counters.forward_failures.fetch_add(1, Relaxed) + 1;
            if let Ok(mut last) = self.last_warning.try_lock()
                && last.is_none_or(|at| at.elapsed() >= WARNING_PAUSE)
            {
                *last = Some(Instant::now());
                let servers = &self.upstreams;
                warn!(target: "dns", ?servers, %error, failures, "cannot forward a query");
            }
            query.failure(Rcode::SERVFAIL)
        })
    }
}

enum Step {
    Reply(Vec<u8>),
    Forward,
    /// Forward, and note the answer: connections to its addresses are meant for this declared name.
    Observe(String, Family),
    /// The pod is unknown.
    Wait,
}

/// The servers in the text of a `resolv.conf`. A link-local one is skipped, since its interface is
/// not one of the pod's.
pub fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver")?;
        Some((words.next()?.parse::<IpAddr>().ok()?, 53).into())
    };
    let servers = resolv_conf.lines().filter_map(server);
    servers.take(MAX_UPSTREAMS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_three_name_servers_count() {
        let text = "# nameserver 192.0.2.9\r\nsearch a.test\r\nnameserver\t192.0.2.1 # ours\r\n\
                    nameserver fe80::1%eth0\nnameserver\n nameserver 2001:db8::1;theirs\n\
                    options ndots:5\nnameserver 192.0.2.2\nnameserver 192.0.2.3";
        let expected = ["192.0.2.1:53", "[2001:db8::1]:53", "192.0.2.2:53"];
        assert_eq!(name_servers(text), expected.map(|it| it.parse().unwrap()));
    }

    #[test]
    fn a_missing_file_is_named() {
        let error = Resolver::new("cluster.local", Path::new("absent.conf")).unwrap_err();
        assert!(error.to_string().starts_with("cannot read absent.conf: "));
    }
}
