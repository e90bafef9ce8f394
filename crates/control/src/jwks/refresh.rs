//! Keeping remote keys fresh, and keeping the last good set for a while when that fails.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::{KeySet, KeySetError, KeySource, KeyStore, RemoteKeys};
use hyper::body::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::dial::Requester;
use super::redact::name;
use super::requests::{KeyRequest, KeyRequests};
use super::{FetchError, Fetcher};
use crate::KeyHealth;
use crate::backoff::Backoff;

/// The wait after a first failure. It doubles with each one that follows.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// How long keys outlive the first of a run of failures. It is istiod's `JwtPubKeyEvictionDuration`.
const MAX_STALENESS: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Anybody can present a token that no key verifies, so the fetches that those cause are this far apart.
const MISS_COOLDOWN: Duration = Duration::from_secs(10);
/// How often the key sets are asked whether they have met such a token.
const MISS_POLL: Duration = Duration::from_millis(500);
/// Keeps the sum with an instant from overflowing.
const LONGEST_INTERVAL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// Issuers that never answer then hold up no other namespace's keys.
const AT_ONCE_FOR_A_NAMESPACE: usize = 8;

type Fetched = (KeySource, Result<(KeySet, Bytes), FetchError>);

pub(crate) struct Refresher {
    interval: Duration,
    fetcher: Arc<Fetcher>,
    sources: HashMap<KeySource, Source>,
    store: KeyStore,
    fetches: JoinSet<Fetched>,
    requests: (KeyRequests, mpsc::Receiver<KeyRequest>),
    /// Those who waited for the last fetch. They go on once its keys have been published.
    served: Vec<oneshot::Sender<()>>,
}

struct Source {
    remote: RemoteKeys,
    namespaces: BTreeSet<Arc<str>>,
    /// Whether one of the operator's own files names it.
    allow_loopback: bool,
    /// The fetch that is under way, and the namespace that it counts against.
    task: Option<(AbortHandle, Arc<str>)>,
    /// When the next fetch may start.
    due: Instant,
    /// When a token that no key verifies may next bring a fetch forward.
    cooldown_ends: Instant,
    /// The requests that wait for the next fetch to end.
    waiters: Vec<oneshot::Sender<()>>,
    retry: Backoff,
    /// The first failure since the last success.
    failing_since: Option<Instant>,
    /// The text of the keys in force.
    text: Option<Bytes>,
    /// The last failure, until a fetch succeeds.
    problem: Option<String>,
    health: KeyHealth,
}

impl Refresher {
    pub(crate) fn new(fetcher: Fetcher, interval: Duration) -> Self {
        Self {
            interval,
            fetcher: Arc::new(fetcher),
            sources: HashMap::new(),
            store: KeyStore::default(),
            fetches: JoinSet::new(),
            requests: KeyRequests::channel(),
            served: Vec::new(),
        }
    }

    pub(crate) fn requests(&self) -> KeyRequests {
        self.requests.0.clone()
    }

    /// Sets the sources to follow, and the namespaces that need them. Those that stay keep their
    /// keys and their schedule. `files` are the operator's own.
    pub(crate) fn want(&mut self, wanted: &[(&str, &RemoteKeys)], files: &[Arc<PolicyFile>]) {
        let files = BTreeSet::from_iter(files.iter().map(|file| &*file.name));
        for source in self.sources.values_mut() {
            source.namespaces.clear();
            source.allow_loopback = false;
            source.remote.timeout = Duration::ZERO;
        }
        for &(namespace, remote) in wanted {
            let source = self
                .sources
                .entry(remote.source.clone())
                .or_insert_with(|| Source {
                    remote: remote.clone(),
                    namespaces: BTreeSet::new(),
                    allow_loopback: false,
                    task: None,
                    due: Instant::now(),
                    cooldown_ends: Instant::now(),
                    waiters: Vec::new(),
                    retry: Backoff::new(FIRST_RETRY),
                    failing_since: None,
                    text: None,
                    problem: None,
                    health: KeyHealth::default(),
                });
            source.namespaces.insert(namespace.into());
            source.allow_loopback |= remote.files.iter().any(|name| files.contains(&**name));
            // The longest, or one namespace could make another's fetches fail.
            source.remote.timeout = source.remote.timeout.max(remote.timeout);
        }
        for (key, dropped) in self.sources.extract_if(|_, it| it.namespaces.is_empty()) {
            self.store.remove(&key);
            dropped.task.inspect(|(task, _)| task.abort());
        }
    }

    /// Makes a source due if its keys have failed to verify a token, since the issuer may have a new
    /// one: OpenID Connect Core, section 10.1.1. A source that is failing keeps to its retries.
    fn note_misses(&mut self, now: Instant) {
        for (key, source) in &mut self.sources {
            let is_at_rest = source.task.is_none() && source.failing_since.is_none();
            if is_at_rest
                && source.cooldown_ends <= now
                && self.store.get(key).is_some_and(|keys| keys.take_miss())
            {
                source.due = source.due.min(now);
                source.cooldown_ends = now + MISS_COOLDOWN;
            }
        }
    }

    /// Keeps `waiter` if its source is being fetched, or is about to be.
    fn enlist(&mut self, (key, waiter): KeyRequest) {
        let now = Instant::now();
        self.note_misses(now);
        if let Some(source) = self.sources.get_mut(&key)
            && source.failing_since.is_none()
            && (source.task.is_some() || source.due <= now)
        {
            if source.waiters.len() == source.waiters.capacity() {
                source.waiters.retain(|it| !it.is_closed());
            }
            source.waiters.push(waiter);
        }
    }

    /// Starts the fetches that are due and have room, and says when the next will be due.
    fn start_due(&mut self) -> Option<Instant> {
        let mut running = HashMap::<Arc<str>, usize>::new();
        for (_, namespace) in self.sources.values().flat_map(|source| &source.task) {
            *running.entry(namespace.clone()).or_default() += 1;
        }
        let mut idle = Vec::from_iter(self.sources.values_mut().filter(|it| it.task.is_none()));
        idle.sort_by_key(|source| source.due);
        let now = Instant::now();
        for source in idle {
            if source.due > now {
                return Some(source.due);
            }
            let has_room = |it: &&Arc<str>| running.get(*it) < Some(&AT_ONCE_FOR_A_NAMESPACE);
            let Some(namespace) = source.namespaces.iter().find(has_room) else {
                continue;
            };
            *running.entry(namespace.clone()).or_default() += 1;
            let (fetcher, remote) = (self.fetcher.clone(), source.remote.clone());
            let (caller, allow_loopback) = (namespace.clone(), source.allow_loopback);
            let task = self.fetches.spawn(async move {
                let requester = Requester {
                    namespace: &caller,
                    allow_loopback,
                };
                let result = fetcher.fetch_for(requester, &remote).await;
                (remote.source, result)
            });
            source.task = Some((task, namespace.clone()));
        }
        None
    }

    /// Waits for a fetch to end, and tells whether it changed the [`store`](Self::store).
    /// Nothing is lost if the future is dropped.
    pub(crate) async fn next(&mut self) -> bool {
        self.served = Vec::new();
        let ended = loop {
            let now = Instant::now();
            self.note_misses(now);
            let due = self.start_due().map(|due| due.min(now + MISS_POLL));
            tokio::select! {
                Some(ended) = self.fetches.join_next_with_id() => break ended,
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
                Some(request) = self.requests.1.recv() => self.enlist(request),
            }
        };
        match ended {
            Ok((task, (key, result))) => {
                // The source may have been dropped, or dropped and wanted again, as the fetch ended.
                let is_current = |source: &&mut Source| {
                    source
                        .task
                        .as_ref()
                        .is_some_and(|(own, _)| own.id() == task)
                };
                let Some(source) = self.sources.get_mut(&key).filter(is_current) else {
                    return false;
                };
                self.served = std::mem::take(&mut source.waiters);
                match source.record(result, self.interval, Instant::now()) {
                    Some(Change::Replaced(keys)) => self.store.insert(key, Arc::new(keys)),
                    Some(Change::Withdrawn) => self.store.remove(&key),
                    None => return false,
                };
                true
            }
            Err(_aborted) => false,
        }
    }

    /// Whether the source has answered or failed yet.
    pub(crate) fn has_tried(&self, source: &KeySource) -> bool {
        let health = self.sources.get(source).map(|source| &source.health);
        health.is_some_and(|health| health.fetched + health.failed > 0)
    }

    pub(crate) fn store(&self) -> &KeyStore {
        &self.store
    }

    pub(crate) fn health(&self) -> BTreeMap<String, KeyHealth> {
        let mut all = BTreeMap::new();
        for (key, source) in &self.sources {
            // Sources that differ only in their query share a name, and the stalest speaks for them.
            let held = all.entry(name(key)).or_insert_with(|| KeyHealth {
                last_success: source.health.last_success,
                ..KeyHealth::default()
            });
            held.fetched += source.health.fetched;
            held.failed += source.health.failed;
            held.last_success = held.last_success.min(source.health.last_success);
        }
        all
    }
}

/// What a fetch does to a source's keys.
enum Change {
    Replaced(KeySet),
    Withdrawn,
}

impl Source {
    /// Plans the next fetch, and says what has become of the keys.
    fn record(
        &mut self,
        result: Result<(KeySet, Bytes), FetchError>,
        interval: Duration,
        now: Instant,
    ) -> Option<Change> {
        let source = &name(&self.remote.source);
        self.task = None;
        match result {
            Ok((keys, text)) => {
                self.health.fetched += 1;
                self.health.last_success = Some(SystemTime::now());
                self.due = now + interval.min(LONGEST_INTERVAL);
                self.retry.reset();
                self.failing_since = None;
                let changed = self.text.replace(text.clone()) != Some(text);
                if self.problem.take().is_some() || changed {
                    info!(target: "jwks", source, "fetched JWT keys");
                }
                changed.then_some(Change::Replaced(keys))
            }
            Err(error) => {
                self.health.failed += 1;
                self.due = now + self.retry.next(LAST_RETRY.min(interval));
                // The issuer has answered with a list of keys, and the old ones are not on it.
                let is_answer = matches!(error, FetchError::Keys(KeySetError::NoUsableKey(_)));
                let is_stale = now - *self.failing_since.get_or_insert(now) >= MAX_STALENESS;
                let withdrawn = self.text.take_if(|_| is_answer || is_stale);
                let error = error.to_string();
                if self.problem.as_ref() != Some(&error) || withdrawn.is_some() {
                    let effect = match self.text {
                        Some(_) => "keeping the last good set, for 7 days at most",
                        None => "the issuer's tokens are refused meanwhile",
                    };
                    warn!(target: "jwks", source, error, "cannot fetch JWT keys; {effect}");
                }
                self.problem = Some(error);
                withdrawn.map(|_| Change::Withdrawn)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use culvert_policy::{Connection, Engine, Resources, Scratch, Signer};

    use culvert_yaml::File;

    use super::*;

    const INTERVAL: Duration = Duration::from_secs(300);

    fn remote(uri: String, seconds: u64) -> RemoteKeys {
        RemoteKeys {
            source: KeySource::Uri(uri),
            timeout: Duration::from_secs(seconds),
            files: ["own.yaml".into()].into(),
        }
    }

    #[tokio::test]
    async fn silent_issuers_of_one_namespace_do_not_hold_up_anothers() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let silent = Vec::from_iter((0..100).map(|n| remote(format!("http://{address}/{n}"), 30)));
        let mut wanted = Vec::from_iter(silent.iter().map(|it| ("lab", it)));
        let mut refresher = Refresher::new(Fetcher::default(), INTERVAL);
        let files = [PolicyFile::new(File::new("own.yaml", ""))];
        refresher.want(&wanted, &files);
        refresher.start_due();

        // It fails at once, when it gets its turn.
        let [own, hasty] = [5, 0].map(|seconds| remote("no address".to_owned(), seconds));
        wanted.extend([("shop", &own), ("lab", &hasty)]);
        refresher.want(&wanted, &files);
        refresher.next().await;
        assert!(refresher.has_tried(&own.source));
        assert_eq!(refresher.sources[&own.source].remote, own);
    }

    #[tokio::test]
    async fn loopback_is_dialled_only_for_the_operators_files() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        for host in ["127.0.0.1", "localhost"] {
            let remote = remote(format!("http://{host}:{port}/"), 30);
            let mut refresher = Refresher::new(Fetcher::default(), INTERVAL);
            refresher.want(
                &[("lab", &remote)],
                &[PolicyFile::new(File::new("other.yaml", ""))],
            );
            refresher.next().await;
            let problem = refresher.sources[&remote.source].problem.as_ref().unwrap();
            assert!(problem.contains("is a loopback address"), "{problem}");
        }
        assert!(listener.accept().is_err());
    }

    #[test]
    fn refused_tokens_cause_one_fetch_in_each_cooldown() {
        let policy = "{apiVersion: security.istio.io/v1, kind: RequestAuthentication, \
            metadata: {name: jwt, namespace: istio-system}, \
            spec: {jwtRules: [{jwksUri: 'https://issuer.test/keys'}]}}";
        let resources = Resources::parse(&[File::new("own.yaml", policy)], &Default::default());
        let engine = Engine::compile(&resources.unwrap(), &[], &Default::default());
        let (remote, signer) = (engine.remote_keys().remove(0), Signer::generate().unwrap());
        let mut refresher = Refresher::new(Fetcher::default(), INTERVAL);
        refresher.want(&[("shop", &remote)], &[]);
        let keys = KeySet::parse(signer.jwks().as_bytes()).unwrap();
        refresher.store.insert(remote.source.clone(), keys.into());
        let engine = engine.with_keys(refresher.store());

        let start = Instant::now();
        let mut causes_a_fetch = |signer: &Signer, second| {
            let token = signer.sign(&serde_json::json!({"iss": "shop"})).unwrap();
            let request = http::Request::get("/").header("host", "web");
            let request = request.header("authorization", format!("Bearer {token}"));
            let mut head = request.body(()).unwrap().into();
            let caller = Connection::new([10, 0, 0, 9].into(), ([10, 0, 0, 1], 80).into());
            let _ = engine.check_http(&caller, &mut head, SystemTime::now(), &mut Scratch::new());
            let now = start + Duration::from_secs(second);
            refresher.sources.get_mut(&remote.source).unwrap().due = now + INTERVAL;
            refresher.note_misses(now);
            refresher.sources[&remote.source].due == now
        };
        let stranger = Signer::generate().unwrap();
        assert!(!causes_a_fetch(&signer, 0));
        let seconds = (1..30).filter(|&second| causes_a_fetch(&stranger, second));
        assert_eq!(Vec::from_iter(seconds), [1, 11, 21]);
    }

    #[test]
    fn keys_are_dropped_after_seven_days_of_failures() {
        let remote = remote("https://issuer.test/keys".to_owned(), 5);
        let mut refresher = Refresher::new(Fetcher::default(), INTERVAL);
        refresher.want(&[("shop", &remote)], &[]);
        let source = refresher.sources.get_mut(&remote.source).unwrap();
        let (start, text) = (Instant::now(), br#"{"keys":[{"kty":"oct","k":"AAAA"}]}"#);
        let mut fetch = |hour, succeeds| {
            let result = match succeeds {
                true => Ok((KeySet::parse(text).unwrap(), Bytes::from_static(text))),
                false => Err(FetchError::Redirects),
            };
            source.record(result, INTERVAL, start + Duration::from_hours(hour))
        };
        assert!(matches!(fetch(0, true), Some(Change::Replaced(_))));
        assert!(fetch(1, false).is_none());
        assert!(fetch(100, true).is_none());
        assert!(fetch(101, false).is_none());
        assert!(fetch(100 + 7 * 24, false).is_none());
        assert!(matches!(
            fetch(101 + 7 * 24, false),
            Some(Change::Withdrawn)
        ));
        assert!(matches!(fetch(300, true), Some(Change::Replaced(_))));
    }
}
