//! JWT keys that live at a `jwksUri`, or behind an issuer's OpenID discovery document.

mod dial;
mod error;
mod fetch;
mod guard;
mod redact;
mod refresh;
mod requests;

use std::io;
use std::sync::Arc;

use culvert_policy::{KeyStore, RemoteKeys};
use tokio::task::JoinSet;

use self::redact::name;

pub use self::error::FetchError;
pub use self::fetch::Fetcher;
pub use self::guard::{Blocked, InvalidCidr};
pub(crate) use self::refresh::Refresher;
pub use self::requests::KeyRequests;

/// Fetches every source once, for a tool with no runtime of its own.
///
/// Gives the keys that arrived, and a message for each source that failed.
pub fn fetch_once(sources: &[RemoteKeys]) -> io::Result<(KeyStore, Vec<String>)> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let fetcher = Arc::new(Fetcher::from_env().map_err(io::Error::other)?);
    let mut fetches = JoinSet::new();
    for remote in sources.iter().cloned() {
        let fetcher = fetcher.clone();
        fetches.spawn_on(
            async move { (fetcher.fetch(&remote).await, remote.source) },
            runtime.handle(),
        );
    }
    let (mut store, mut failures) = (KeyStore::default(), Vec::new());
    for (result, source) in runtime.block_on(fetches.join_all()) {
        match result {
            Ok((keys, _)) => drop(store.insert(source, Arc::new(keys))),
            Err(error) => failures.push(format!(
                "cannot fetch the JWT keys of {}: {error}",
                name(&source)
            )),
        }
    }
    failures.sort();
    // A name lookup that has timed out may still hold a thread.
    runtime.shutdown_background();
    Ok((store, failures))
}
