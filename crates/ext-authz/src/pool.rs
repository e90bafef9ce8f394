//! The connections that one workload keeps to its provider, on one thread.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use culvert_policy::ext_authz::{HttpService, Outcome, Protocol};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout_at};

use crate::check::Check;
use crate::connection::{Dial, Http1, Http2};
use crate::{grpc, http1};

/// A connection that has had no call for between one and two of these is closed.
const IDLE_TIME: Duration = Duration::from_secs(30);
/// Past this many, the connection that was used longest ago is closed.
const MAX_KEPT: usize = 256;

/// Connections by `K`, which must tell apart every two ways to reach a provider.
pub struct Pool<K>(Rc<Kept<K>>);

struct Kept<K> {
    /// The most recently used is last.
    entries: RefCell<Vec<Entry<K>>>,
    is_swept: Cell<bool>,
}

struct Entry<K> {
    key: K,
    connection: Connection,
    used: Instant,
}

enum Connection {
    /// It leaves the pool for each call.
    Http1(Http1),
    Http2(Rc<Http2>),
}

impl<K> Default for Pool<K> {
    fn default() -> Self {
        Self(Rc::new(Kept {
            entries: RefCell::default(),
            is_swept: Cell::new(false),
        }))
    }
}

impl<K: Clone + PartialEq + 'static> Pool<K> {
    /// Asks the provider at `key` about `check`. An error says why no reply came before `deadline`,
    /// and another endpoint may then be tried. Dropping the future cancels the call.
    pub async fn ask(
        &self,
        key: &K,
        dial: &dyn Fn() -> Dial,
        check: &Check,
        deadline: Instant,
    ) -> Result<Outcome, String> {
        let once = async |kept| {
            let replied = match &check.provider.protocol {
                Protocol::Grpc => self.ask_grpc(key, kept, dial, check, deadline).await,
                Protocol::Http(service) => {
                    self.ask_http(key, kept, dial, check, service, deadline)
                        .await
                }
            };
            replied.map(|outcome| match outcome {
                // The reply may be the refusal of a loop, which a forged depth can bring about.
                Outcome::Failed(why) if check.depth() > 1 => Outcome::Unusable(why),
                outcome => outcome,
            })
        };
        let is_grpc = check.provider.protocol == Protocol::Grpc;
        if let Some(kept) = self.take(key, is_grpc) {
            let outcome = once(Some(kept)).await;
            // The provider may have closed the connection just as it was chosen.
            if outcome.is_ok() || Instant::now() >= deadline {
                return outcome;
            }
        }
        // Another gRPC call that met the same end may have dialled by now.
        once(is_grpc.then(|| self.take(key, true)).flatten()).await
    }

    /// Closes each connection as soon as its calls have ended.
    pub fn clear(&self) {
        self.0.entries.take();
    }

    async fn ask_grpc(
        &self,
        key: &K,
        kept: Option<Connection>,
        dial: &dyn Fn() -> Dial,
        check: &Check,
        deadline: Instant,
    ) -> Result<Outcome, String> {
        let connection = match kept {
            Some(Connection::Http2(connection)) => connection,
            _ => Rc::new(Http2::open(dial())),
        };
        self.keep(key, Connection::Http2(connection.clone()));
        let call = async { grpc::call(connection.sender.clone().await?, check, deadline).await };
        let outcome = within(deadline, check, call).await;
        if outcome.is_err() {
            // It may have died in silence. The calls that are on it go on.
            (self.0.entries.borrow_mut()).retain(
                |it| !matches!(&it.connection, Connection::Http2(other) if Rc::ptr_eq(other, &connection)),
            );
        }
        outcome
    }

    async fn ask_http(
        &self,
        key: &K,
        kept: Option<Connection>,
        dial: &dyn Fn() -> Dial,
        check: &Check,
        service: &HttpService,
        deadline: Instant,
    ) -> Result<Outcome, String> {
        let Ok(request) = http1::request(check, service) else {
            return Ok(Outcome::Unusable("the request cannot be put to it".into()));
        };
        let call = async {
            let mut connection = match kept {
                Some(Connection::Http1(connection)) => connection,
                _ => Http1::open(dial()).await?,
            };
            Ok((
                http1::call(&mut connection.sender, request).await?,
                connection,
            ))
        };
        let (Some(response), connection) = within(deadline, check, call).await? else {
            return Ok(Outcome::Unusable(
                "its reply is malformed or too large".into(),
            ));
        };
        // The status has decided. A body that is late must not turn a denial into a failure.
        let (head, body) = response.into_parts();
        let body = timeout_at(deadline, http1::read_body(body))
            .await
            .ok()
            .flatten();
        if body.is_some() {
            self.keep(key, Connection::Http1(connection));
        }
        Ok(http1::outcome(head, body, service))
    }

    fn take(&self, key: &K, is_grpc: bool) -> Option<Connection> {
        let mut entries = self.0.entries.borrow_mut();
        let found = entries.iter().rposition(|entry| {
            entry.key == *key
                && match &entry.connection {
                    Connection::Http1(it) => !is_grpc && !it.sender.is_closed(),
                    Connection::Http2(_) => is_grpc,
                }
        })?;
        Some(entries.remove(found).connection)
    }

    fn keep(&self, key: &K, connection: Connection) {
        let mut entries = self.0.entries.borrow_mut();
        if entries.len() == MAX_KEPT {
            entries.remove(0);
        }
        entries.push(Entry {
            key: key.clone(),
            connection,
            used: Instant::now(),
        });
        if !self.0.is_swept.replace(true) {
            spawn_local(sweep(Rc::downgrade(&self.0)));
        }
    }
}

/// Closes idle connections, until there are none.
async fn sweep<K>(kept: Weak<Kept<K>>) {
    loop {
        sleep(IDLE_TIME).await;
        let Some(kept) = kept.upgrade() else { return };
        let mut entries = kept.entries.borrow_mut();
        entries.retain(|entry| entry.used.elapsed() < IDLE_TIME);
        if entries.is_empty() {
            *entries = Vec::new();
            return kept.is_swept.set(false);
        }
    }
}

async fn within<T>(
    deadline: Instant,
    check: &Check,
    call: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    let late = |_| Err(format!("no reply in {:?}", check.provider.timeout));
    timeout_at(deadline, call).await.unwrap_or_else(late)
}
