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
use crate::message::{Answer, Query, Transport, question};
use crate::metrics::{Counts, Labels, Table};
use crate::{PodContext, name_servers, upstream};

/// How long a new pod's queries wait for the control plane to describe it. Clients take SERVFAIL as
/// final, and ask again after 5 s of silence.
const POD_WAIT: Duration = Duration::from_secs(5);
const POD_POLL: Duration = Duration::from_millis(20);

/// The least time between two warnings, which any pod can provoke.
const WARNING_PAUSE: Duration = Duration::from_secs(30);

/// What all of a proxy's pods share: the cluster's domain, the upstream servers, and the counters.
pub struct Resolver {
    cluster_domain: String,
    upstreams: Vec<SocketAddr>,
    offers_ipv6: bool,
    preferred_namespace: Option<String>,
    last_warning: Mutex<Option<Instant>>,
    counts: Table,
    waited_microseconds: AtomicU64,
    shed: AtomicU64,
    cache_hits: AtomicU64,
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
            preferred_namespace: None,
            counts: Table::default(),
            waited_microseconds: AtomicU64::new(0),
            shed: AtomicU64::new(0),
            cache_hits: AtomicU64::new(0),
        }
    }

    /// Gives out no IPv6 address of a service, for a proxy that does not listen on IPv6.
    pub fn without_ipv6(self) -> Self {
        Self {
            offers_ipv6: false,
            ..self
        }
    }

    /// Has this namespace's service win over others of its name, but for a pod's own and the canonical.
    pub fn preferring(self, preferred_namespace: Option<String>) -> Self {
        Self {
            preferred_namespace,
            ..self
        }
    }

    /// The counts of each label set.
    pub fn counts(&self) -> Vec<(Labels, Counts)> {
        self.counts.snapshot()
    }

    /// The time spent waiting for upstream servers.
    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited_microseconds.load(Relaxed))
    }

    /// The queries that failed because their pod had too many waiting.
    pub fn shed(&self) -> u64 {
        self.shed.load(Relaxed)
    }

    /// The queries that were answered with an earlier reply from upstream.
    pub fn cache_hits(&self) -> u64 {
        self.cache_hits.load(Relaxed)
    }

    /// An address that the pod would be given for `name`, and an IPv4 one if there is any.
    pub async fn address_of(&self, context: &dyn PodContext, name: &str) -> Option<IpAddr> {
        for kind in [Rtype::A, Rtype::AAAA] {
            let bytes = question(name, kind)?;
            for transport in [Transport::Udp, Transport::Tcp] {
                let reply = self.resolve(context, &Query::new(&bytes, transport)?).await;
                let answer = Answer::read(&reply, kind)?;
                if let Some(&address) = answer.addresses.first() {
                    return Some(address);
                } else if !answer.is_truncated {
                    break;
                }
            }
        }
        None
    }

    /// The reply, after whatever wait it takes.
    pub(crate) async fn resolve(&self, context: &dyn PodContext, query: &Query<'_>) -> Vec<u8> {
        let (labels, start) = (self.count_request(context, query), Instant::now());
        loop {
            match self.consult(context, query) {
                Step::Reply(reply) => return reply,
                Step::Forward => return self.forward(context, query, &labels).await,
                Step::Observe(name, family) => {
                    let reply = self.forward(context, query, &labels).await;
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
        self.count_request(context, query);
        if let Step::Reply(reply) = self.consult(context, query) {
            return reply;
        }
        self.shed.fetch_add(1, Relaxed);
        query.failure(Rcode::SERVFAIL)
    }

    fn count_request(&self, context: &dyn PodContext, query: &Query<'_>) -> Labels {
        let source = context.view().map(|view| view.local().metadata.clone());
        let labels = Labels::new(query, source);
        self.counts.update(&labels, |it| it.requests += 1);
        labels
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
        let (domain, preferred) = (&self.cluster_domain, self.preferred_namespace.as_deref());
        let Some(mut found) = lookup(&view, (domain, preferred), &name, family) else {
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

    async fn forward(
        &self,
        context: &dyn PodContext,
        query: &Query<'_>,
        labels: &Labels,
    ) -> Vec<u8> {
        let start = Instant::now();
        if let Some(reply) = context.cache().and_then(|it| it.borrow().get(query, start)) {
            self.cache_hits.fetch_add(1, Relaxed);
            return reply;
        }
        self.counts.update(labels, |it| it.forwarded += 1);
        let outcome = upstream::ask(context, &self.upstreams, query).await;
        let took = start.elapsed();
        (self.waited_microseconds).fetch_add(took.as_micros() as u64, Relaxed);
        (self.counts).update(labels, |it| it.observe(took, outcome.is_err()));
        if let (Ok(reply), Some(cache)) = (&outcome, context.cache()) {
            cache.borrow_mut().insert(query, reply, start);
        }
        outcome.unwrap_or_else(|error| {
            if let Ok(mut last) = self.last_warning.try_lock()
                && last.is_none_or(|at| at.elapsed() >= WARNING_PAUSE)
            {
                *last = Some(Instant::now());
                let servers = &self.upstreams;
                warn!(target: "dns", ?servers, %error, "cannot forward a query");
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_is_named() {
        let error = Resolver::new("cluster.local", Path::new("absent.conf"))
            .err()
            .unwrap();
        assert!(error.to_string().starts_with("cannot read absent.conf: "));
    }
}
