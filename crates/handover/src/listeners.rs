//! The listening sockets that a proxy shares with the process that it starts in its place.
//!
//! Both hold the same sockets, so no connection is refused or left in a queue that closes. One of
//! them accepts at a time.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio_util::sync::CancellationToken;

/// What a listener is for, and the address that the configuration gives it.
pub(crate) type ListenerName = (String, SocketAddr);

/// A process's listeners, and whose turn it is to accept on them.
#[derive(Default)]
pub struct SharedListeners {
    inherited: Mutex<Vec<(ListenerName, OwnedFd)>>,
    /// `None` if no successor will need them.
    copies: Mutex<Option<Vec<(ListenerName, OwnedFd)>>>,
    are_shared: AtomicBool,
    accepting: CancellationToken,
    given_away: CancellationToken,
}

impl SharedListeners {
    /// For a process that binds its own. With `can_share`, a successor may be given them.
    pub fn new(can_share: bool) -> Self {
        let this = Self::default();
        *lock(&this.copies) = can_share.then(Vec::new);
        this.accepting.cancel();
        this
    }

    pub(crate) fn inherit(listeners: Vec<(ListenerName, OwnedFd)>) -> Self {
        Self {
            inherited: Mutex::new(listeners),
            copies: Mutex::new(Some(Vec::new())),
            are_shared: true.into(),
            ..Self::default()
        }
    }

    /// The listener that the predecessor had for the same purpose and address, or else a new one.
    pub fn take_or_bind<T: AsFd + From<OwnedFd>>(
        &self,
        purpose: &str,
        address: SocketAddr,
        bind: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let name = (purpose.to_owned(), address);
        let mut inherited = lock(&self.inherited);
        let listener = match inherited.iter().position(|(known, _)| *known == name) {
            Some(index) => inherited.remove(index).1.into(),
            None => bind()?,
        };
        if let Some(copies) = &mut *lock(&self.copies) {
            copies.push((name, listener.as_fd().try_clone_to_owned()?));
        }
        Ok(listener)
    }

    /// Resolves once it is this process's turn to accept.
    pub async fn accepting(&self) {
        self.accepting.cancelled().await;
    }

    /// Resolves once it is the successor's.
    pub async fn given_away(&self) {
        self.given_away.cancelled().await;
    }

    /// Whether it is.
    pub fn is_given_away(&self) -> bool {
        self.given_away.is_cancelled()
    }

    /// Whether another process may hold the same sockets, which must then be left as they are.
    pub fn are_shared(&self) -> bool {
        self.are_shared.load(Ordering::SeqCst)
    }

    /// Closes the copies, which would keep the ports open once nobody accepts.
    pub fn stop_sharing(&self) {
        lock(&self.copies).take();
    }

    pub(crate) fn copies(&self) -> io::Result<(Vec<ListenerName>, Vec<OwnedFd>)> {
        self.are_shared.store(true, Ordering::SeqCst);
        let copy = |(name, it): &(ListenerName, OwnedFd)| Ok((name.clone(), it.try_clone()?));
        lock(&self.copies).iter().flatten().map(copy).collect()
    }

    /// Also closes the inherited ones that the configuration no longer has.
    pub(crate) fn start_accepting(&self) {
        lock(&self.inherited).clear();
        self.accepting.cancel();
    }

    pub(crate) fn give_away(&self) {
        self.given_away.cancel();
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
