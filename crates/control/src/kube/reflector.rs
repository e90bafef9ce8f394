//! Keeping a copy of one collection: list it, watch it, and list it again when the watch cannot
//! go on from where it was.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{debug, error, info, warn};

use super::KubeSource;
use super::client::{self, Error};
use super::collection::{Collection, Event, Page};
use super::kind::Kind;
use super::store::{Item, MAX_NAMESPACE_BYTES, Store};
use crate::backoff::Backoff;
use crate::client::ResponseBody;

const PAGE_OBJECTS: usize = 500;
/// A page over this is asked for again with fewer objects.
const MAX_PAGE_BYTES: usize = 32 << 20;
/// More pages than a full store has objects.
const MAX_PAGES: usize = 1 << 20;
/// etcd holds objects of up to 1.5 MiB, unless it is told otherwise.
const MAX_EVENT_BYTES: usize = 8 << 20;

/// The wait after a first failure. It doubles with each one that follows.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// A watch that ends sooner has failed, even if it ends cleanly.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A watch starts with the events that it missed, and nothing marks their end. It counts as up to
/// date after this long.
const CATCH_UP: Duration = Duration::from_millis(500);
/// A watch that is not answered in this time counts as lost, although the wait for it goes on.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// Only a list can tell whether an evicted namespace fits again. One follows an edit there after a
/// wait that doubles, so that a busy namespace cannot keep every node listing.
const FIRST_RELIST: Duration = Duration::from_secs(1);
const LAST_RELIST: Duration = Duration::from_secs(120);
/// How often a failure that persists is logged again.
const REMINDER: Duration = Duration::from_secs(60);

/// How often a CRD that is not installed is looked for.
const ABSENT_RETRY: Duration = Duration::from_secs(20);

const NOT_FOUND: u16 = 404;
const GONE: u16 = 410;

/// A collection that has been listed.
#[derive(Debug)]
pub(super) struct Stores<T> {
    pub(super) store: Store<T>,
    pub(super) is_current: bool,
    /// No change that was made before this is missing.
    pub(super) confirmed: Instant,
}

impl<T> Clone for Stores<T> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            ..*self
        }
    }
}

impl<T: Item> Stores<T> {
    /// The parts of one collection that were watched in different namespaces. With none, it is empty.
    pub(super) fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        let empty = Self {
            store: Store::default(),
            is_current: true,
            confirmed: Instant::now(),
        };
        parts.into_iter().fold(empty, |all, part| Self {
            store: all.store.join(&part.store),
            is_current: all.is_current && part.is_current,
            confirmed: all.confirmed.min(part.confirmed),
        })
    }
}

/// The latest of a collection; `None` until it has been listed. Dropping it ends the watch.
pub(super) type Mirror<K> = watch::Receiver<Option<Stores<K>>>;

/// The tasks that follow each collection. They end when this is dropped.
pub(super) struct Reflectors {
    source: Arc<KubeSource>,
    probes: watch::Receiver<()>,
    changes: watch::Sender<()>,
    tasks: JoinSet<()>,
}

impl Reflectors {
    /// The receiver is told whenever any collection changes.
    pub(super) fn new(
        source: &KubeSource,
        probes: watch::Receiver<()>,
    ) -> (Self, watch::Receiver<()>) {
        let (changes, changed) = watch::channel(());
        let reflectors = Self {
            source: Arc::new(source.clone()),
            probes,
            changes,
            tasks: JoinSet::new(),
        };
        (reflectors, changed)
    }

    pub(super) fn add<K: Kind>(&mut self, collection: Collection) -> Mirror<K> {
        let (output, stores) = watch::channel(None);
        let readers = output.clone();
        let reflector = Reflector {
            source: self.source.clone(),
            collection: Arc::new(collection),
            probes: self.probes.clone(),
            output,
            changes: self.changes.clone(),
            store: Store::default(),
            version: None,
            confirmed: Instant::now(),
            is_listed: false,
            retry: Backoff::new(FIRST_RETRY),
            relist: Backoff::new(FIRST_RELIST),
            relist_at: None,
            complaint: None,
        };
        self.tasks.spawn(async move {
            tokio::select! {
                never = reflector.run() => match never {},
                () = readers.closed() => {}
            }
        });
        stores
    }

    /// Passes a task's panic on, since its collection would otherwise pass for current.
    pub(super) async fn run(&mut self) -> Infallible {
        while let Some(ended) = self.tasks.join_next().await {
            if let Some(panic) = ended.err().and_then(|it| it.try_into_panic().ok()) {
                std::panic::resume_unwind(panic);
            }
        }
        std::future::pending().await
    }
}

struct Reflector<K> {
    source: Arc<KubeSource>,
    collection: Arc<Collection>,
    probes: watch::Receiver<()>,
    output: watch::Sender<Option<Stores<K>>>,
    changes: watch::Sender<()>,
    store: Store<K>,
    /// Where the next watch starts. `None` when a list must come first.
    version: Option<String>,
    confirmed: Instant,
    is_listed: bool,
    retry: Backoff,
    relist: Backoff,
    relist_at: Option<Instant>,
    /// The last failure that was logged, until a watch has caught up.
    complaint: Option<(String, Instant)>,
}

/// Why a watch that has not failed is over.
#[derive(PartialEq)]
enum End {
    ByServer,
    ByUs,
}

impl<K: Kind> Reflector<K> {
    async fn run(mut self) -> Infallible {
        loop {
            let outcome = match self.version.clone() {
                None => self.list().await,
                Some(version) => self.watch(&version).await,
            };
            match outcome {
                Ok(()) => {}
                Err(Error::Refused(status))
                    if status.code == NOT_FOUND && self.collection.is_optional =>
                {
                    self.version = None;
                    if !self.collection.try_next_version() {
                        self.note_absent();
                        sleep(ABSENT_RETRY).await;
                    }
                }
                Err(error) => {
                    self.note(&error);
                    sleep(self.retry.next(LAST_RETRY)).await;
                }
            }
        }
    }

    fn name(&self) -> &str {
        self.collection.name.as_deref().unwrap_or(K::NAME)
    }

    /// A kind that the cluster does not know has no objects.
    fn note_absent(&mut self) {
        let had_any = std::mem::take(&mut self.store).len() > 0;
        let was_listed = std::mem::replace(&mut self.is_listed, true);
        if self.complaint.take().is_some() || had_any || !was_listed {
            debug!(target: "kube", resource = self.name(), "its CRD is not installed");
            self.publish();
        }
    }

    /// Replaces the store once the last page is in: part of a list would lack policies.
    async fn list(&mut self) -> Result<(), Error> {
        let (mut fresh, mut next, mut limit) = (Store::default(), String::new(), PAGE_OBJECTS);
        for _ in 0..MAX_PAGES {
            let page = timeout(self.source.patience, self.page(limit, &next)).await;
            let (page, bytes) = match page.map_err(|_| Error::Silent)? {
                Err(Error::TooLarge(_)) if limit > 1 => {
                    limit = limit.div_ceil(4);
                    continue;
                }
                page => page?,
            };
            // One namespace's large objects must not slow the listing of all the others.
            if bytes < MAX_PAGE_BYTES / 8 {
                limit = PAGE_OBJECTS.min(limit * 2);
            }
            for object in page.items.iter().flatten() {
                let (namespace, name) = (&*object.metadata.namespace, &object.metadata.name);
                if !fresh.evicted().contains(namespace)
                    && let Some(item) = K::keep(object, &self.source.revision)
                {
                    let same = self.store.get(namespace, name).filter(|it| ***it == item);
                    let item = same.cloned().unwrap_or_else(|| Arc::new(item));
                    fresh.insert(namespace, name, item);
                }
                // Readiness and xDS share this thread.
                tokio::task::coop::consume_budget().await;
            }
            next = page.metadata.next;
            if next.is_empty() {
                if !std::mem::replace(&mut self.is_listed, true) {
                    info!(target: "kube", resource = self.name(), count = fresh.len(), "synced");
                }
                if fresh.evicted().is_empty() {
                    self.relist.reset();
                }
                (self.store, self.relist_at) = (fresh, None);
                self.version = Some(page.metadata.resource_version);
                self.publish();
                return Ok(());
            }
        }
        Err(Error::EndlessList)
    }

    /// A page, and its size.
    async fn page(&self, limit: usize, next: &str) -> Result<(Page, usize), Error> {
        let limit = limit.to_string();
        let mut query = vec![("limit", limit.as_str())];
        if !next.is_empty() {
            query.push(("continue", next));
        } else if K::IS_METADATA_ONLY && !self.is_listed {
            // From the server's cache: etcd would have to read every pod of the cluster, for each
            // node. Later lists do not ask for this, since a cache can be behind what is held.
            query.push(("resourceVersion", "0"));
        }
        let body = self.collection.list::<K>(&self.source, &query).await?;
        let text = client::whole(body, MAX_PAGE_BYTES).await?;
        let bytes = text.len();
        let parse = tokio::task::spawn_blocking(move || serde_json::from_slice(&text));
        Ok((parse.await.map_err(|_| Error::Silent)??, bytes))
    }

    /// Applies events until the watch ends.
    async fn watch(&mut self, version: &str) -> Result<(), Error> {
        let (source, collection) = (self.source.clone(), self.collection.clone());
        let stretch = rand::random_range(1.0..2.0);
        let seconds = source.watch_time.mul_f64(stretch).as_secs().max(1);
        self.probes.mark_unchanged();
        let asked = Instant::now();
        let mut request = pin!(collection.watch::<K>(&source, version, seconds));
        let body = match timeout(ANSWER_TIME, &mut request).await {
            Ok(body) => body?,
            Err(_) => {
                if self.complaint.is_none() {
                    self.note(&Error::Silent);
                }
                let late = timeout(source.patience, request).await;
                late.map_err(|_| Error::Silent)??
            }
        };

        let start = Instant::now();
        // Bookmarks are not promised, so the only silence that proves anything is an overrun.
        let deadline = start + Duration::from_secs(seconds) + source.patience;
        let outcome = timeout_at(deadline, self.events(body, asked)).await;
        let outcome = outcome.unwrap_or(Err(Error::Silent));
        if start.elapsed() < SHORTEST_WATCH && !matches!(outcome, Ok(End::ByUs)) {
            return outcome.and(Err(Error::WatchEndedAtOnce));
        }
        self.retry.reset();
        outcome.map(drop)
    }

    /// Events come one to a line. One that is cut short comes again in the next watch.
    async fn events(&mut self, mut body: ResponseBody, asked: Instant) -> Result<End, Error> {
        let (mut line, caught_up) = (Vec::new(), Instant::now() + CATCH_UP);
        loop {
            let (is_confirmed, relist_at) = (self.confirmed >= asked, self.relist_at);
            let chunk = tokio::select! {
                biased;
                chunk = body.chunk() => chunk?,
                () = sleep_until(caught_up), if !is_confirmed => {
                    if self.complaint.take().is_some() {
                        info!(target: "kube", resource = self.name(), "watching again");
                    }
                    self.confirmed = asked;
                    self.publish();
                    continue;
                }
                Ok(()) = self.probes.changed(), if is_confirmed => return Ok(End::ByUs),
                () = sleep_until(relist_at.unwrap_or(asked)), if relist_at.is_some() => {
                    self.version = None;
                    return Ok(End::ByUs);
                }
            };
            let Some(chunk) = chunk else {
                return Ok(End::ByServer);
            };
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                if line.len() + piece.len() > MAX_EVENT_BYTES {
                    return Err(Error::TooLarge(MAX_EVENT_BYTES));
                }
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    let text = std::mem::take(&mut line);
                    if !text.trim_ascii().is_empty() {
                        self.apply(serde_json::from_slice(&text)?)?;
                    }
                }
            }
        }
    }

    fn apply(&mut self, event: Event) -> Result<(), Error> {
        let may_free_room = !matches!(event, Event::Added(_));
        let (item, metadata) = match event {
            Event::Added(object) | Event::Modified(object) => {
                (K::keep(&object, &self.source.revision), object.metadata)
            }
            Event::Deleted(object) => (None, object.metadata),
            Event::Bookmark(object) => {
                self.version = Some(object.metadata.resource_version);
                return Ok(());
            }
            Event::Error(status) => return Err(Error::Refused(status)),
        };
        let (namespace, name) = (&*metadata.namespace, &metadata.name);
        if may_free_room && !self.store.evicted().is_empty() {
            self.plan_relist(self.store.evicted().contains(namespace));
        }
        let changed = match item {
            Some(item) => self.store.insert(namespace, name, Arc::new(item)),
            None => self.store.remove(namespace, name),
        };
        self.version = Some(metadata.resource_version);
        if changed {
            self.publish();
        }
        Ok(())
    }

    /// An edit elsewhere helps only a namespace that was evicted from a full store, which is rare.
    fn plan_relist(&mut self, is_evicted: bool) {
        let latest = Instant::now() + LAST_RELIST * 5;
        let planned = self.relist_at.get_or_insert(latest);
        if is_evicted && *planned > Instant::now() + LAST_RELIST * 2 {
            *planned = Instant::now() + self.relist.next(LAST_RELIST);
        }
    }

    fn publish(&self) {
        let before = self.output.send_replace(Some(Stores {
            store: self.store.clone(),
            is_current: self.complaint.is_none(),
            confirmed: self.confirmed,
        }));
        self.changes.send_replace(());
        let before = before.map(|it| it.store).unwrap_or_default();
        for namespace in self.store.evicted().difference(before.evicted()) {
            let limit = format!("{} MiB", MAX_NAMESPACE_BYTES >> 20);
            let effect = K::FALLBACK.unwrap_or("the pods that they may govern refuse every caller");
            error!(target: "kube", resource = self.name(), %namespace, limit, "a namespace's resources are too large to hold, so {effect}");
        }
    }

    /// Logs a failure, and decides whether the watch can go on from where it was.
    fn note(&mut self, error: &Error) {
        let can_resume = match error {
            Error::Refused(status) => matches!(status.code, 401 | 429 | 503),
            Error::TooLarge(_) | Error::Json(_) | Error::Request(_) => false,
            _ => true,
        };
        if !can_resume {
            self.version = None;
        }
        // History is compacted every few minutes, so one 410 is routine.
        if matches!(error, Error::Refused(status) if status.code == GONE) && self.retry.is_fresh() {
            debug!(target: "kube", resource = self.name(), "the watch has expired; listing again");
            return;
        }
        let error = error.to_string();
        let is_said = |(said, at): &(String, Instant)| *said == error && at.elapsed() < REMINDER;
        if self.complaint.as_ref().is_some_and(is_said) {
            return;
        }
        let effect = match self.is_listed {
            true => "what was last seen is kept",
            false => K::FALLBACK.unwrap_or("no caller is served"),
        };
        let server = &self.source.address;
        warn!(target: "kube", resource = self.name(), %server, error, "cannot follow the Kubernetes API; meanwhile {effect}");
        self.complaint = Some((error, Instant::now()));
        if self.is_listed || K::FALLBACK.is_some() {
            self.publish();
        }
    }
}
