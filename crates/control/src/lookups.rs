//! The system's look-ups of the names of JWT issuers, which users chose.
//!
//! Each holds a thread until the resolver gives up, however long ago its connection did. So all who
//! want one name share a look-up, and a namespace has only a share of the threads.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use tokio::sync::watch;

const MAX_NAMES: usize = 256;
const MAX_NAMES_FOR_A_NAMESPACE: usize = 64;

type Found = Result<Vec<IpAddr>, String>;

pub(crate) static SYSTEM: Lookups =
    Lookups::new(|name| Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect()));

pub(crate) struct Lookups {
    resolver: fn(&str) -> io::Result<Vec<IpAddr>>,
    by_name: Mutex<BTreeMap<String, Running>>,
}

struct Running {
    /// That of the caller who began it.
    namespace: String,
    found: watch::Receiver<Option<Found>>,
}

impl Lookups {
    /// `resolver` may block.
    const fn new(resolver: fn(&str) -> io::Result<Vec<IpAddr>>) -> Self {
        Self {
            resolver,
            by_name: Mutex::new(BTreeMap::new()),
        }
    }

    /// Resolves `name` for a caller in `namespace`, who sets the deadline.
    pub(crate) async fn resolve(&self, name: &str, namespace: &str) -> Found {
        if let Ok(ip) = name.parse() {
            return Ok(vec![ip]);
        }
        let mut found = self.join(name, namespace)?;
        let ended = found.wait_for(Option::is_some).await.ok();
        (ended.and_then(|found| found.clone()))
            .unwrap_or_else(|| Err("the look-up failed".to_owned()))
    }

    fn join(&self, name: &str, namespace: &str) -> Result<watch::Receiver<Option<Found>>, String> {
        let mut running = self.running();
        if let Some(shared) = running.get(name) {
            return Ok(shared.found.clone());
        }
        let own = running.values().filter(|it| it.namespace == namespace);
        if running.len() >= MAX_NAMES || own.count() >= MAX_NAMES_FOR_A_NAMESPACE {
            return Err("too many names are being looked up".to_owned());
        }
        let (sender, found) = watch::channel(None);
        let entry = Running {
            namespace: namespace.to_owned(),
            found: found.clone(),
        };
        running.insert(name.to_owned(), entry);
        let (resolver, name) = (self.resolver, name.to_owned());
        // Not in the runtime's pool, where pushes and scrapes would wait behind it.
        let started = thread::Builder::new().spawn(move || {
            sender.send_replace(Some(resolver(&name).map_err(|error| error.to_string())));
        });
        started.map_err(|error| error.to_string())?;
        Ok(found)
    }

    /// Those that still have a thread.
    fn running(&self) -> MutexGuard<'_, BTreeMap<String, Running>> {
        let mut all = self.by_name.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, it| it.found.has_changed().is_ok());
        all
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;

    use super::*;

    #[test]
    fn silent_names_hold_up_only_their_own_callers() {
        static SILENCE: RwLock<()> = RwLock::new(());
        let lookups = Lookups::new(|name| {
            let _ended = name.starts_with("silent").then(|| SILENCE.read());
            Ok(vec![[192, 0, 2, 1].into()])
        });
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.max_blocking_threads(1).build().unwrap();
        let _silence = SILENCE.write();
        runtime.block_on(async {
            let begins = |name: &str| lookups.join(name, "lab").is_ok();
            assert!((0..1000).all(|_| begins("silent")));
            assert!(lookups.resolve("sound", "lab").await.is_ok());

            let waiting = (0..1000).filter(|n| begins(&format!("silent-{n}")));
            assert!(waiting.count() < MAX_NAMES_FOR_A_NAMESPACE);
            assert!(lookups.resolve("sound", "shop").await.is_ok());
        });
    }
}
