//! One worker's connections to one endpoint, which all callers' requests share.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use culvert_proto::head::Head;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, WeakShared};
use http::Version;

use super::host::{DialError, Host};
use super::stream::Upstream;
use super::{h1, h2};
use crate::local_reply::LocalReply;
use crate::router::failure::Failure;
use crate::router::frame::Fault;
use crate::router::limits;

type Dial = LocalBoxFuture<'static, Result<Rc<h2::Connection>, DialError>>;

#[derive(Default)]
pub(in crate::router) struct Pool {
    /// Each with the time of the first sweep that found it idle. The last was used last.
    idle: RefCell<Vec<(Box<h1::Connection>, Option<Instant>)>>,
    multiplexed: RefCell<Vec<Rc<h2::Connection>>>,
    /// The HTTP/2 connection that requests are waiting for.
    dial: RefCell<Option<WeakShared<Dial>>>,
}

impl Pool {
    /// Queues the head of a request in this version, on a connection that has room or on a new one.
    pub(in crate::router) async fn send(
        &self,
        host: &impl Host,
        (head, version, has_body): (&Head, Version, bool),
    ) -> Result<Upstream, Failure> {
        if version == Version::HTTP_2 {
            let exchange = self.multiplexed(host).await?.start(head, has_body);
            return exchange.map(Upstream::Http2).map_err(|fault| match fault {
                // The request has no form in HTTP/2, which is not the endpoint's doing.
                Fault::Malformed(_) => Failure::Refused(LocalReply::BAD_REQUEST.into(), None),
                fault => Failure::Upstream(fault),
            });
        }
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => {
                let transport = host.dial().await.map_err(Failure::Connect)?;
                Box::new(h1::Connection::new(transport))
            }
        };
        connection.start(head).map_err(Failure::Upstream)?;
        Ok(Upstream::Http1(connection))
    }

    fn take_idle(&self) -> Option<Box<h1::Connection>> {
        loop {
            let (mut connection, _) = self.idle.borrow_mut().pop()?;
            match connection.is_reusable() {
                true => return Some(connection),
                false => connection.close(),
            }
        }
    }

    async fn multiplexed(&self, host: &impl Host) -> Result<Rc<h2::Connection>, Failure> {
        loop {
            self.multiplexed.borrow_mut().retain(|it| it.is_usable());
            if let Some(connection) = self.multiplexed.borrow().iter().find(|it| it.has_room()) {
                return Ok(connection.clone());
            }
            let under_way = self.dial.borrow().as_ref().and_then(WeakShared::upgrade);
            let under_way = under_way.filter(|it| it.peek().is_none());
            let is_own = under_way.is_none();
            let dial = under_way.unwrap_or_else(|| {
                let transport = host.dial();
                let connect = async move {
                    let connection = h2::Connection::new(transport.await?).await;
                    connection.map(Rc::new).map_err(|error| DialError {
                        message: error.to_string().into(),
                        is_overload: false,
                    })
                };
                connect.boxed_local().shared()
            });
            self.dial.replace(dial.downgrade());
            let connection = dial.await.map_err(Failure::Connect)?;
            let mut all = self.multiplexed.borrow_mut();
            if !all.iter().any(|it| Rc::ptr_eq(it, &connection)) {
                all.push(connection.clone());
            }
            // Each dial settles at least one request, even at an endpoint that takes none.
            if is_own {
                return Ok(connection);
            }
        }
    }

    /// Takes back the connection of an exchange that has ended in order.
    pub(in crate::router) fn release(&self, upstream: Upstream) {
        if let Upstream::Http1(mut connection) = upstream {
            let mut idle = self.idle.borrow_mut();
            match idle.len() < limits::IDLE_CONNECTIONS && connection.is_reusable() {
                true => idle.push((connection, None)),
                false => connection.close(),
            }
        }
    }

    /// See [`Endpoint::close_idle`](crate::router::Endpoint::close_idle). Returns whether any is left.
    pub(in crate::router) fn close_idle(&self, limit: Duration) -> bool {
        let (now, mut idle) = (Instant::now(), self.idle.borrow_mut());
        let done = idle.extract_if(.., |(connection, since)| {
            now - *since.get_or_insert(now) >= limit || !connection.is_reusable()
        });
        done.for_each(|(connection, _)| connection.close());
        let mut multiplexed = self.multiplexed.borrow_mut();
        multiplexed
            .retain(|it| it.is_usable() && it.idle_since().is_none_or(|since| now - since < limit));
        !idle.is_empty() || !multiplexed.is_empty()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close_idle(Duration::ZERO);
    }
}
