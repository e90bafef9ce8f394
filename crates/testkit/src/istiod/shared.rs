//! The state that the test and the server share.

use std::sync::{Condvar, Mutex, MutexGuard};

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::ca::Signer;
use super::record::Record;
use super::xds::Xds;

pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
    /// While false, every connection is cut.
    pub(super) running: watch::Sender<bool>,
    /// While false, certificate requests are recorded but not answered.
    pub(super) signing: watch::Sender<bool>,
    /// While false, xDS responses are made but not sent.
    pub(super) responding: watch::Sender<bool>,
}

pub(super) struct State {
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) token: String,
    pub(super) record: Record,
    pub(super) xds: Xds,
    pub(super) ca: Signer,
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic in the server")
    }

    pub(super) fn change<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let result = edit(&mut self.lock());
        self.changed.notify_all();
        result
    }
}
