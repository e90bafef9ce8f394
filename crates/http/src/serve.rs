//! The life of an inspected connection: detect its protocol, and hand it to the driver for that.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, ready};

use culvert_net::{BufferAccount, BufferedIo, Io, Limit, RelayLimits};
use culvert_policy::Engine;
use culvert_proto::sniff::{self, Protocol, SmugglingGuard};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::debug;

use crate::context::Context;
use crate::error::Error;
use crate::manager::ConnectionManager;
use crate::{h1, h2, limits};

/// Serves a connection to a port that has HTTP or JWT rules, or rules on the name in the
/// application's own TLS. It applies changes of policy and winds down on a drain by itself.
///
/// `policy` must not have seen a later value than the one that admitted the connection.
pub async fn serve<D: Io>(
    downstream: D,
    upstream: TcpStream,
    relay_limits: Arc<RelayLimits>,
    policy: watch::Receiver<Arc<impl AsRef<Engine>>>,
    context: Context,
) -> Result<(), Error> {
    let account = BufferAccount::new(relay_limits, limits::PIPE_BYTES);
    let (downstream, upstream) = (
        BufferedIo::new(downstream, &account),
        BufferedIo::new(upstream, &account),
    );
    let engine = (**policy.borrow()).as_ref().clone();
    let manager = Rc::new(ConnectionManager::new(context, engine, account));
    tokio::select! {
        biased;
        revoked = manager.follow_changes(policy) => Err(revoked),
        outcome = dispatch(&manager, downstream, upstream) => outcome,
        shed = manager.account.enforce() => Err(shed.into()),
    }
}

/// Ends an opaque flow in which a request appears.
#[derive(Default)]
struct RejectHttp(SmugglingGuard);

impl culvert_net::RelayFilter for RejectHttp {
    type Error = Error;

    fn on_client_data(&mut self, bytes: &[u8]) -> Result<(), Error> {
        (self.0.allows(bytes).then_some(())).ok_or(Error::HttpInOpaqueFlow)
    }

    fn on_server_data(&mut self, bytes: &[u8]) {
        self.0.on_server_data(bytes);
    }
}

async fn dispatch<D: Io>(
    manager: &Rc<ConnectionManager>,
    downstream: BufferedIo<D>,
    upstream: BufferedIo<TcpStream>,
) -> Result<(), Error> {
    let Some(protocol) = detect(manager, &downstream, &upstream).await? else {
        downstream.side().close_on_drop();
        upstream.side().close_on_drop();
        return Ok(());
    };
    debug!(target: "http", ?protocol, "protocol detected");
    let has_http_rules = manager.has_http_rules();
    match protocol {
        Protocol::Http1 if has_http_rules => h1::serve(manager.clone(), downstream, upstream).await,
        Protocol::Http2 if has_http_rules => {
            Box::pin(h2::serve(manager.clone(), downstream, upstream)).await
        }
        _ => {
            manager.authorize_opaque(protocol)?;
            culvert_net::relay_buffered(
                &downstream,
                &upstream,
                has_http_rules.then(RejectHttp::default),
            )
            .await
        }
    }
}

/// Waits until either side shows what it speaks. `None` means that one closed before either did.
///
/// Silence decides nothing, however long it lasts. A greeting from the application decides at once,
/// so server-first protocols need no timeout.
async fn detect<D: Io>(
    manager: &ConnectionManager,
    downstream: &BufferedIo<D>,
    upstream: &BufferedIo<TcpStream>,
) -> Result<Option<Protocol>, Error> {
    let mut deadline = None;
    poll_fn(|cx| {
        let (mut downstream, mut upstream) = (downstream.side(), upstream.side());
        while downstream.poll_fill(cx)? == Poll::Ready(true) {
            if let Some(protocol) = sniff::detect(&downstream.held) {
                return Poll::Ready(Ok(Some(protocol)));
            }
        }
        let is_tls = sniff::starts_tls(&downstream.held);
        let unfinished = if is_tls {
            Protocol::UnreadableTls
        } else {
            Protocol::Other
        };
        while upstream.held.len() < limits::HEAD_BYTES
            && upstream.poll_fill(cx)? == Poll::Ready(true)
        {}
        if sniff::is_greeting(&upstream.held) && !is_tls {
            return Poll::Ready(Ok(Some(Protocol::Other)));
        }
        if downstream.ended || upstream.ended {
            let needs_verdict = !downstream.held.is_empty() || manager.allows_opaque();
            return Poll::Ready(Ok(needs_verdict.then_some(unfinished)));
        }
        if downstream.held.is_empty() {
            return Poll::Pending;
        }
        let deadline = deadline.get_or_insert_with(|| {
            let may_be_opaque = !is_tls && manager.allows_opaque();
            Box::pin(sleep(if may_be_opaque {
                limits::SNIFF_TIME
            } else {
                limits::HEAD_TIME
            }))
        });
        ready!(deadline.as_mut().poll(cx));
        if !manager.allows_opaque() {
            manager.account.hit(Limit::Deadline);
        }
        Poll::Ready(Ok(Some(unfinished)))
    })
    .await
}
