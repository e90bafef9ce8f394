//! The proxy's own look-ups of external hosts, kept for as long as their TTL says.
//!
//! The C library does not give the TTL, and its queries would be captured like the application's.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use domain::base::Rtype;
use domain::base::iana::Rcode;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;

use crate::history::History;
use crate::message::{Answer, Query, Transport, question};
use crate::{SearchList, SocketFactory, upstream};

const MAX_NAMES: usize = 4096;
const MAX_ADDRESSES: usize = 32;
/// Look-ups under way. More are refused, so that a flood of names cannot use up descriptors.
const MAX_LOOKUPS: usize = 256;
/// The part of them that one namespace may have.
const MAX_SEARCHES_FOR_A_NAMESPACE: usize = 64;
pub(crate) const LONGEST_TTL: Duration = Duration::from_secs(60 * 60);
/// How long a failure, or a line of the hosts file, is kept.
const BRIEFLY: Duration = Duration::from_secs(2);
/// How long one family's addresses are kept when the query for the other has failed.
const PARTIAL_TTL: Duration = Duration::from_secs(30);

/// A cache in front of the hosts file and the name servers. Names are absolute.
pub struct Hosts {
    servers: Vec<SocketAddr>,
    hosts_file: PathBuf,
    /// All who want a name at once share one look-up.
    names: Mutex<HashMap<String, Arc<OnceCell<CacheEntry>>>>,
    lookups: Semaphore,
    /// For each namespace that is searching, a count that each of its searches holds.
    searching: Mutex<HashMap<String, Arc<()>>>,
    pub(crate) history: History,
}

/// A name's addresses, IPv4 first; or why it has none.
pub type Resolved = Result<Arc<[IpAddr]>, Arc<str>>;

pub(crate) struct CacheEntry {
    pub(crate) outcome: Resolved,
    pub(crate) until: Instant,
    /// Whether a query went unanswered, so that the name may have addresses after all.
    pub(crate) is_failure: bool,
}

impl Hosts {
    /// Asks `servers` for what `hosts_file` does not list.
    pub fn new(servers: Vec<SocketAddr>, hosts_file: impl Into<PathBuf>) -> Self {
        Self {
            servers,
            hosts_file: hosts_file.into(),
            names: Mutex::default(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            searching: Mutex::default(),
            history: History::default(),
        }
    }

    /// Resolves `name`, which is in lower case, through `sockets`.
    pub async fn resolve(&self, sockets: &dyn SocketFactory, name: &str) -> Resolved {
        let cell = self.cell(name);
        let entry = cell
            .get_or_init(|| Box::pin(self.look_up(sockets, name)))
            .await;
        entry.outcome.clone()
    }

    /// Resolves a name that may be relative, as the C library would, for a caller in `namespace`.
    ///
    /// Answers are kept under the name as it is given, so one `Hosts` must not do both this and
    /// [`resolve`](Self::resolve).
    pub async fn search(
        &self,
        sockets: &dyn SocketFactory,
        (name, list): (&str, &SearchList),
        namespace: &str,
    ) -> Resolved {
        let name = name.to_ascii_lowercase();
        let search = async || {
            let _share = self.share(namespace)?;
            let mut found = self.listed(name.trim_end_matches('.'));
            for candidate in list.candidates(&name) {
                if found.as_ref().is_some_and(|it| it.outcome.is_ok()) {
                    break;
                }
                found = Some(self.look_up(sockets, &candidate).await);
            }
            found.ok_or_else(|| Arc::from("it is not a DNS name"))
        };
        let cell = self.cell(&name);
        let entry = cell.get_or_try_init(|| Box::pin(search())).await?;
        entry.outcome.clone()
    }

    fn share(&self, namespace: &str) -> Result<Arc<()>, Arc<str>> {
        let mut all = self
            .searching
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, count| Arc::strong_count(count) > 1);
        let count = all.entry(namespace.to_owned()).or_default();
        match Arc::strong_count(count) > MAX_SEARCHES_FOR_A_NAMESPACE {
            true => Err("too many names are being looked up".into()),
            false => Ok(count.clone()),
        }
    }

    /// What the hosts file has for `name`.
    fn listed(&self, name: &str) -> Option<CacheEntry> {
        let file = std::fs::read_to_string(&self.hosts_file).unwrap_or_default();
        let addresses = Some(listed(&file, name)).filter(|it| !it.is_empty())?;
        Some(CacheEntry {
            outcome: Ok(addresses.into()),
            until: Instant::now() + BRIEFLY,
            is_failure: false,
        })
    }

    fn cell(&self, name: &str) -> Arc<OnceCell<CacheEntry>> {
        let now = Instant::now();
        let is_live = |cell: &Arc<OnceCell<CacheEntry>>| match cell.get() {
            Some(entry) => now < entry.until,
            None => Arc::strong_count(cell) > 1,
        };
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cell) = names.get(name).filter(|cell| is_live(cell)) {
            return cell.clone();
        }
        if names.len() >= MAX_NAMES {
            // Makes room for many, so that this is rare.
            let mut room = MAX_NAMES / 2;
            names.retain(|_, cell| {
                is_live(cell) && room.checked_sub(1).map(|left| room = left).is_some()
            });
        }
        let cell = Arc::<OnceCell<CacheEntry>>::default();
        names.insert(name.to_owned(), cell.clone());
        cell
    }

    pub(crate) async fn look_up(&self, sockets: &dyn SocketFactory, name: &str) -> CacheEntry {
        let keep = |outcome, ttl: Duration, is_failure| CacheEntry {
            outcome,
            is_failure,
            until: Instant::now() + ttl.min(LONGEST_TTL),
        };
        let Ok(_permit) = self.lookups.try_acquire() else {
            return keep(
                Err("too many names are being looked up".into()),
                Duration::ZERO,
                true,
            );
        };
        if let Some(listed) = self.listed(name) {
            return listed;
        }

        let answers = tokio::join!(
            self.ask(sockets, name, Rtype::A),
            self.ask(sockets, name, Rtype::AAAA)
        );
        let (mut addresses, mut ttl, mut problem) = (Vec::new(), LONGEST_TTL, None);
        let is_failure = answers.0.is_err() || answers.1.is_err();
        for answer in [answers.0, answers.1] {
            match answer {
                Ok(answer) if answer.code == Rcode::NXDOMAIN => {
                    problem.get_or_insert("there is no such name".to_owned());
                    ttl = ttl.min(PARTIAL_TTL);
                }
                Ok(answer) => {
                    addresses.extend(answer.addresses.into_iter().take(MAX_ADDRESSES));
                    ttl = ttl.min(answer.ttl);
                }
                Err(error) => {
                    problem.get_or_insert(error);
                    ttl = ttl.min(PARTIAL_TTL);
                }
            }
        }
        match addresses.is_empty() {
            true => keep(
                Err(problem.as_deref().unwrap_or("it has no address").into()),
                BRIEFLY,
                is_failure,
            ),
            false => keep(Ok(addresses.into()), ttl, is_failure),
        }
    }

    async fn ask(
        &self,
        sockets: &dyn SocketFactory,
        name: &str,
        kind: Rtype,
    ) -> Result<Answer, String> {
        let bytes = question(name, kind).ok_or("it is not a DNS name")?;
        for transport in [Transport::Udp, Transport::Tcp] {
            let query = Query::new(&bytes, transport).ok_or("it is not a DNS name")?;
            let reply = upstream::ask(sockets, &self.servers, &query).await;
            let reply = reply.map_err(|error| format!("no name server answered: {error}"))?;
            let answer = Answer::read(&reply, kind).ok_or("the answer is malformed")?;
            match answer.code {
                _ if answer.is_truncated => {}
                Rcode::NOERROR | Rcode::NXDOMAIN => return Ok(answer),
                code => return Err(format!("the name server answered {code}")),
            }
        }
        Err("the answer is truncated".to_owned())
    }
}

fn listed(hosts_file: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse::<IpAddr>().ok()?;
        words
            .any(|word| word.eq_ignore_ascii_case(name))
            .then_some(address)
    };
    let mut addresses = Vec::from_iter(hosts_file.lines().filter_map(address));
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}
