//! Relays a client that is not in a tunnel to its [`HttpIo`].

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use culvert_net::{BufferedIo, Io, poll_relay};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::io::HttpIo;
use super::state::Driver;
use crate::Error;

/// Relays `client` to what [`inspect`](super::inspect) has given.
pub fn serve<C: Io>(
    client: C,
    (server, task): (HttpIo, impl Future<Output = Result<(), Error>> + 'static),
) -> Serve<C> {
    let driver = server.driver.clone();
    let account = driver.borrow().charge.account.clone();
    Serve {
        task: task.boxed_local(),
        server: Some(BufferedIo::new(server, &account)),
        client: BufferedIo::new(client, &account),
        driver,
        relayed: Ok(()),
    }
}

/// Resolves when the connection is over. Dropping it before then resets both sides.
#[must_use]
pub struct Serve<C: Io> {
    task: LocalBoxFuture<'static, Result<(), Error>>,
    /// The application's side, until both directions have ended.
    pub server: Option<BufferedIo<HttpIo>>,
    /// The client's side.
    pub client: BufferedIo<C>,
    driver: Rc<RefCell<Driver>>,
    relayed: io::Result<()>,
}

impl<C: Io> Future for Serve<C> {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // What is held for a client that has been denied must not reach it.
        let has_failed = matches!(this.driver.borrow().outcome, Some(Err(_)));
        if let Some(server) = this.server.as_ref().filter(|_| !has_failed)
            && let Poll::Ready(relayed) = poll_relay(cx, &this.client, server)
        {
            (this.relayed, this.server) = (relayed, None);
        }
        let outcome = ready!(this.task.poll_unpin(cx));
        if this.server.is_some() && matches!(this.driver.borrow().outcome, Some(Ok(()))) {
            this.client.side().close_on_drop();
        }
        let relayed = std::mem::replace(&mut this.relayed, Ok(()));
        Poll::Ready(outcome.and(relayed.map_err(Error::Io)))
    }
}
