//! Shares outbound tunnels between the connections of one thread.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::hash::Hash;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use culvert_net::Tasks;
use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::sync::watch;
use tokio::time::timeout_at;

use crate::placement::{Placement, place};
use crate::{Client, ClientTunnel, Request, Response, Stream, StreamError, TunnelError};

/// Tunnels for one key. At 100 streams each, that is more than one address has ports.
const MAX_TUNNELS: usize = 1024;

/// How often a CONNECT is sent before its failure is reported.
const ATTEMPTS: usize = 3;

/// A dial that times out has been sending only rarely for this long, and may have missed the link's
/// return. Whoever has waited for it no longer than this gets another.
const LATE_IN_DIAL: Duration = Duration::from_secs(5);

/// How long streams wait for a spare tunnel, beyond the two round trips that it takes, before they
/// share one after all.
const SPARE_PATIENCE: Duration = Duration::from_secs(1);

/// After a dial has failed, streams share the tunnels that there are for this long.
const SPARE_BACKOFF: Duration = Duration::from_secs(10);

/// Outbound tunnels by key. The key must hold all that makes two tunnels differ: both identities
/// and both addresses.
pub struct Pool<K> {
    peers: Rc<RefCell<HashMap<K, Peer>>>,
    tasks: Tasks,
}

#[derive(Default)]
struct Peer {
    /// Oldest first. Filling them in that order lets the spare ones go idle and close.
    tunnels: Vec<Client>,
    /// The one dial for streams that no tunnel has room for. All who wait for it share its result.
    dial: Option<Dial>,
    /// Dials for streams that would do better on another tunnel, and until when each is waited for.
    spares: Vec<(Dial, Instant)>,
    no_spares_until: Option<Instant>,
}

impl Peer {
    fn end_dial(&mut self, dial: &Dial) {
        self.dial.take_if(|it| it.same_channel(dial));
        self.spares.retain(|(it, _)| !it.same_channel(dial));
    }
}

type Dial = watch::Receiver<Option<Dialled>>;
type Dialled = Result<Client, Arc<TunnelError>>;

impl<K: Clone + Eq + Hash + 'static> Pool<K> {
    /// Opens a stream on a tunnel that has room, calling `dial` to make one if none has.
    ///
    /// Nothing is sent on a stream before its answer, so the CONNECT is safely sent again if it
    /// crossed a GOAWAY, or if its tunnel turns out to be dead or silent.
    pub async fn open<F>(
        &self,
        key: &K,
        request: &Request,
        dial: impl Fn() -> F,
    ) -> Result<(Response, Stream), StreamError>
    where
        F: Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    {
        let (mut attempts, mut replacement) = (0, None::<Client>);
        let mut has_found_dead = false;
        loop {
            // After a reboot, all of a peer's tunnels are dead, and each shows it only when used.
            let needs_new = has_found_dead && attempts + 1 == ATTEMPTS;
            let usable = replacement.take().filter(|it| it.0.borrow().can_open());
            let placed = match usable {
                Some(client) => Some(client),
                None if needs_new => None,
                None => self.place(key, &dial).await,
            };
            let (client, is_new) = match placed {
                Some(client) => (client, false),
                None => {
                    let client = self.new_tunnel(key, &dial).await?;
                    let tunnel = || client.0.borrow();
                    let load = tunnel().load(Instant::now());
                    let is_taken = load.streams > 0 && load.is_on_long_path();
                    if tunnel().can_open() && is_taken && !needs_new {
                        // One of those who waited with us has it.
                        continue;
                    }
                    if tunnel().is_admitting() && !tunnel().can_open() {
                        if tunnel().has_streams() {
                            // Those who waited with us have filled it.
                            continue;
                        }
                        // The server allows no stream at all.
                        client.drain();
                    }
                    (client, true)
                }
            };

            attempts += 1;
            let answer = tokio::select! {
                biased;
                answer = client.open(request) => answer,
                other = self.replace_if_silent(key, &client, &dial), if attempts < ATTEMPTS => {
                    replacement = Some(other?);
                    continue;
                }
            };
            match answer {
                Err(StreamError::Refused) if attempts < ATTEMPTS => {}
                Err(StreamError::Tunnel(_)) if attempts < ATTEMPTS && !is_new => {
                    has_found_dead = true
                }
                Err(StreamError::ResponseTimeout) => {
                    // Pings will tell if the peer is dead. Until then, send others elsewhere.
                    client.drain();
                    return Err(StreamError::ResponseTimeout);
                }
                result => return result,
            }
        }
    }

    /// Stops using the tunnels of the keys that `is_stale` picks. Their open streams go on.
    pub fn retire(&self, mut is_stale: impl FnMut(&K) -> bool) {
        for (_, peer) in self.peers.borrow().iter().filter(|(key, _)| is_stale(key)) {
            peer.tunnels.iter().for_each(Client::drain);
        }
    }

    /// Retires every tunnel, and waits until they have closed.
    pub async fn close(&self) {
        self.retire(|_| true);
        self.tasks.close().await;
    }

    /// Cuts every tunnel and every dial.
    pub fn abort(&self) {
        self.tasks.abort();
        self.peers.borrow_mut().clear();
    }

    /// Picks the best of the tunnels that have room, if any has. First it may wait for a spare.
    async fn place<F>(&self, key: &K, dial: impl Fn() -> F) -> Option<Client>
    where
        F: Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    {
        let (mut may_dial, mut latest) = (true, None);
        loop {
            let (best, (mut spare, deadline)) = {
                let (mut peers, now) = (self.peers.borrow_mut(), Instant::now());
                let peer = peers.get_mut(key)?;
                let with_room = || peer.tunnels.iter().filter(|it| it.0.borrow().can_open());
                let loads: SmallVec<[_; 4]> =
                    with_room().map(|it| it.0.borrow().load(now)).collect();
                let Placement { index, grow_to } = place(&loads)?;
                let best = with_room().nth(index).cloned();
                let Some(bound) = grow_to else {
                    return best;
                };

                let patience = SPARE_PATIENCE + 2 * loads[index].min_rtt;
                if may_dial
                    && loads.len() + peer.spares.len() < bound
                    && peer.tunnels.len() + peer.spares.len() < MAX_TUNNELS
                    && peer.no_spares_until.is_none_or(|until| until <= now)
                {
                    may_dial = false;
                    let spare = self.spawn_tunnel(key.clone(), Box::pin(dial()));
                    peer.spares.push((spare, now + patience));
                }
                // A spare goes to whoever sees it first, so this may come round again.
                let awaited = now..*latest.get_or_insert(now + 2 * patience);
                match peer.spares.iter().rfind(|(_, at)| awaited.contains(at)) {
                    Some(spare) => (best, spare.clone()),
                    None => return best,
                }
            };
            if let Ok(Err(_)) = timeout_at(deadline.into(), spare.wait_for(Option::is_some)).await {
                return best;
            }
        }
    }

    /// Finds another tunnel, should `client` fall silent. Until there is one, the CONNECT that waits
    /// on `client` may yet be answered. It must be polled in the same task as that, whose waker it
    /// relies on.
    async fn replace_if_silent<F>(
        &self,
        key: &K,
        client: &Client,
        dial: impl Fn() -> F,
    ) -> Result<Client, StreamError>
    where
        F: Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    {
        let is_silent = || client.0.borrow().is_silent();
        poll_fn(|_| {
            if is_silent() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;

        // The peer's other tunnels may be just as silent, and not know it yet.
        let now = Instant::now();
        let is_proven = |it: &&Client| it.0.borrow().can_open() && it.0.borrow().is_lively(now);
        let find = |peer: &Peer| peer.tunnels.iter().find(is_proven).cloned();
        if let Some(other) = self.peers.borrow().get(key).and_then(find) {
            return Ok(other);
        }
        match Box::pin(self.wait_for_dial(key, dial)).await {
            Err(_) if !is_silent() => pending().await,
            other => other,
        }
    }

    async fn new_tunnel<F>(&self, key: &K, dial: impl Fn() -> F) -> Result<Client, StreamError>
    where
        F: Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    {
        let is_dialling = |peer: &Peer| peer.dial.is_some();
        let joined = (self.peers.borrow().get(key).is_some_and(is_dialling)).then(Instant::now);
        match self.wait_for_dial(key, &dial).await {
            Err(StreamError::Tunnel(error))
                if error.is_dial_timeout()
                    && joined.is_some_and(|at| at.elapsed() < LATE_IN_DIAL) =>
            {
                self.wait_for_dial(key, &dial).await
            }
            dialled => dialled,
        }
    }

    async fn wait_for_dial<F>(&self, key: &K, dial: impl Fn() -> F) -> Result<Client, StreamError>
    where
        F: Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    {
        let mut result = {
            let mut peers = self.peers.borrow_mut();
            let peer = peers.entry(key.clone()).or_default();
            if peer.tunnels.len() >= MAX_TUNNELS {
                let error = io::Error::other(format!("it has {MAX_TUNNELS} tunnels already"));
                return Err(TunnelError::Dial(Arc::new(error)).into());
            }
            peer.dial
                .get_or_insert_with(|| self.spawn_tunnel(key.clone(), Box::pin(dial())))
                .clone()
        };
        let dialled = result
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|result| result.clone());
        dialled
            .ok_or(TunnelError::Closed)?
            .map_err(StreamError::Tunnel)
    }

    /// Dials and then drives a tunnel in a task of its own, so that it outlives whoever asked.
    fn spawn_tunnel(
        &self,
        key: K,
        dial: impl Future<Output = Result<ClientTunnel, TunnelError>> + 'static,
    ) -> Dial {
        let (sender, receiver) = watch::channel(None);
        let (peers, tasks) = (self.peers.clone(), self.tasks.clone());
        let update = move |change: &dyn Fn(&mut Peer)| {
            let mut peers = peers.borrow_mut();
            let peer = peers.entry(key.clone()).or_default();
            change(peer);
            if peer.tunnels.is_empty() && peer.dial.is_none() && peer.spares.is_empty() {
                peers.remove(&key);
            }
        };

        self.tasks.spawn(async move {
            let (client, driver) = match dial.await {
                Ok(tunnel) => tunnel.start(),
                Err(error) => {
                    update(&|peer| {
                        peer.end_dial(&sender.subscribe());
                        peer.no_spares_until = Some(Instant::now() + SPARE_BACKOFF);
                    });
                    sender.send_replace(Some(Err(Arc::new(error))));
                    return;
                }
            };
            update(&|peer| {
                peer.end_dial(&sender.subscribe());
                peer.tunnels.push(client.clone());
            });
            sender.send_replace(Some(Ok(client.clone())));
            if client.0.borrow().is_retiring(Instant::now()) {
                // Its first turn would close it. Those who waited go first: they open their streams
                // and learn what the server makes of an expired certificate, or they dial again.
                sender.closed().await;
            }
            drop(sender);
            if tasks.is_closed() {
                client.drain();
            }

            driver.await;
            update(&|peer| {
                peer.tunnels
                    .retain(|other| !Rc::ptr_eq(&other.0, &client.0))
            });
        });
        receiver
    }
}

impl<K> Default for Pool<K> {
    fn default() -> Self {
        Self {
            peers: Rc::default(),
            tasks: Tasks::default(),
        }
    }
}
