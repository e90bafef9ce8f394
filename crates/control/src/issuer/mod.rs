//! Certificates from Istio's CA: one for each identity in use, renewed in good time.

mod fetch;
mod queue;
mod source;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use culvert_identity::{Credentials, SpiffeId};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use self::fetch::FetchError;
use self::queue::{Priority, Queue};
pub use self::source::CaSource;
use crate::backoff::Backoff;

const AT_ONCE: usize = 8;
/// istiod refuses a new pod's identity until it has seen the pod, which seldom takes longer.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// The longest wait between attempts when the certificate is missing or about to expire.
const LAST_RETRY_IN_NEED: Duration = Duration::from_secs(15);
const LAST_RETRY: Duration = Duration::from_secs(150);
/// How often a waiting renewal looks at the clock and at the root file.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

/// How soon a first certificate is needed. Either goes before renewals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// A connection is waiting for it.
    Waiting,
    /// A pod will need it.
    Prefetch,
}

/// Where one identity stands.
#[derive(Debug, Clone)]
pub struct CertificateState {
    /// The identity.
    pub identity: SpiffeId,
    /// The last good certificate, with its chain, roots and dates. It may have expired.
    pub credentials: Option<Arc<Credentials>>,
    /// Why the last request failed, if it did.
    pub problem: Option<String>,
}

/// The requests made so far, for metrics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct IssuerHealth {
    /// Those that gave a usable certificate.
    pub issued: u64,
    /// Those that did not.
    pub failed: u64,
}

/// Obtains and renews certificates. Clones share them.
#[derive(Clone)]
pub struct Issuer(Arc<Shared>);

struct Shared {
    source: CaSource,
    queue: Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<SpiffeId, Entry>,
    health: IssuerHealth,
}

struct Entry {
    current: Current,
    priority: Priority,
    problem: Option<String>,
}

type Current = watch::Sender<Option<Arc<Credentials>>>;

impl Issuer {
    /// Does nothing until the first [`subscribe`](Self::subscribe).
    pub fn new(source: CaSource) -> Self {
        Self(Arc::new(Shared {
            source,
            queue: Queue::new(AT_ONCE),
            state: Mutex::default(),
        }))
    }

    /// The certificate of `id`: `None` until the first arrives, and never again after that.
    ///
    /// It is renewed while any receiver lives, by a task on the runtime of the first caller.
    /// Call again to raise the urgency.
    pub fn subscribe(
        &self,
        id: &SpiffeId,
        urgency: Urgency,
    ) -> watch::Receiver<Option<Arc<Credentials>>> {
        let priority = match urgency {
            Urgency::Waiting => Priority::Waiting,
            Urgency::Prefetch => Priority::Prefetch,
        };
        let mut state = self.lock();
        if let Some(entry) = state.entries.get_mut(id) {
            if remaining(&entry.current).is_zero() {
                entry.priority = entry.priority.max(priority);
                self.0.queue.raise(id, priority);
            }
            return entry.current.subscribe();
        }
        let (current, receiver) = watch::channel(None);
        tokio::spawn(self.clone().tend(id.clone(), current.clone()));
        let entry = Entry {
            current,
            priority,
            problem: None,
        };
        state.entries.insert(id.clone(), entry);
        receiver
    }

    /// Every identity in use, in order.
    pub fn certificates(&self) -> Vec<CertificateState> {
        let describe = |(id, entry): (&SpiffeId, &Entry)| CertificateState {
            identity: id.clone(),
            credentials: entry.current.borrow().clone(),
            problem: entry.problem.clone(),
        };
        self.lock().entries.iter().map(describe).collect()
    }

    /// The counts of requests.
    pub fn health(&self) -> IssuerHealth {
        self.lock().health
    }

    async fn tend(self, id: SpiffeId, current: Current) {
        let forget = async {
            loop {
                current.closed().await;
                // Under the lock, since a new subscriber may have come just now.
                let mut state = self.lock();
                if current.is_closed() {
                    state.entries.remove(&id);
                    return;
                }
            }
        };
        tokio::select! {
            () = forget => {}
            () = self.renew(&id, &current) => {}
        }
    }

    async fn renew(&self, id: &SpiffeId, current: &Current) {
        let mut backoff = Backoff::new(FIRST_RETRY);
        let roots = &self.0.source.endpoint.roots;
        loop {
            let turn = {
                let state = self.lock();
                self.0.queue.join(id, state.entries[id].priority)
            };
            let permit = turn.await;
            let roots_before = roots.file_contents();
            let outcome = fetch::fetch(&self.0.source, id).await;
            drop(permit);

            // Half of what is left, not of the whole: istiod dates a certificate two minutes back.
            let wait = if self.record(id, outcome) {
                backoff.reset();
                (remaining(current) / 2).max(FIRST_RETRY)
            } else {
                backoff.next((remaining(current) / 4).clamp(LAST_RETRY_IN_NEED, LAST_RETRY))
            };
            // Peers' roots come only with a certificate, so a new root for istiod calls for one.
            // The wall clock is watched too, because timers stand still in a suspended machine.
            let (due, started) = (SystemTime::now() + wait, tokio::time::Instant::now());
            while let Ok(left) = due.duration_since(SystemTime::now())
                && started.elapsed() < wait
                && (roots.file_contents()).is_none_or(|now| Some(now) == roots_before)
            {
                sleep(left.min(LOOK_INTERVAL)).await;
            }
        }
    }

    /// Whether there is a new certificate. A failure leaves the one in use.
    fn record(&self, id: &SpiffeId, outcome: Result<Credentials, FetchError>) -> bool {
        let State { entries, health } = &mut *self.lock();
        let entry = entries.get_mut(id).expect("only its own task removes it");
        entry.problem = outcome.as_ref().err().map(FetchError::to_string);
        match outcome {
            Ok(credentials) => {
                health.issued += 1;
                entry.priority = Priority::Renewal;
                entry.current.send_replace(Some(Arc::new(credentials)));
                let seconds_left = remaining(&entry.current).as_secs();
                info!(target: "identity", identity = %id, seconds_left, "obtained a certificate");
                true
            }
            Err(error) => {
                health.failed += 1;
                let seconds_left = remaining(&entry.current).as_secs();
                let address = &self.0.source.endpoint.address;
                warn!(target: "identity", identity = %id, %address, %error, seconds_left, "cannot obtain a certificate; will try again");
                false
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How long the certificate in use stays valid; zero if there is none.
fn remaining(current: &Current) -> Duration {
    let expiry = (current.borrow().as_ref()).map(|credentials| credentials.validity().not_after);
    expiry
        .and_then(|expiry| expiry.duration_since(SystemTime::now()).ok())
        .unwrap_or_default()
}
