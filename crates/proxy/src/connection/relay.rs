//! Joins an accepted downstream to its upstream.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;

use culvert_http::{Context, Observed, Observer};
use culvert_mesh::Snapshot;
use culvert_net::RelayLimits;
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::watch;

use super::downstream::DownstreamIo;
use super::error::Error;
use super::metered::Metered;
use super::upstream::Upstream;
use crate::metrics::ConnectionLog;

/// How policy wants a connection's bytes to be relayed. An observer reports the dry-run and AUDIT
/// rules that they meet, and can neither change nor hold them.
#[expect(
    clippy::large_enum_variant,
    reason = "it lives only in the set-up, which is boxed"
)]
pub(crate) enum Mode {
    /// Untouched.
    Tcp(Option<Box<Observer>>),
    /// Through the HTTP filter chain, which follows changes of policy by itself.
    Http(HttpRelay, Option<Box<Observer>>),
}

/// What the HTTP filter chain needs besides the two sides.
pub(crate) struct HttpRelay {
    /// Has seen the snapshot that admitted the connection, and no later one.
    pub(crate) policy: watch::Receiver<Arc<Snapshot>>,
    pub(crate) context: Context,
}

impl Mode {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Tcp(_) => "tcp",
            Self::Http(..) => "http",
        }
    }
}

/// Relays until both directions have ended. Dropping the future before then resets both sides.
///
/// Between a stream and a socket the tunnel's task moves the bytes, and the future is only a handle.
/// The other cases are boxed, so that they do not enlarge the task of every connection.
pub(super) fn relay(
    downstream: DownstreamIo,
    upstream: Upstream,
    mode: Mode,
    limits: &Arc<RelayLimits>,
    log: &Rc<ConnectionLog>,
) -> impl Future<Output = Result<(), Error>> + Unpin + use<> {
    use DownstreamIo as Down;
    let client = |socket, unread| Metered::client(socket, log).starting_with(unread);
    let in_tunnel = match (downstream, upstream, mode) {
        (Down::Socket(socket, unread), Upstream::Stream(stream, _), Mode::Tcp(None)) => {
            stream.relay(client(socket, unread))
        }
        (Down::Stream(stream), Upstream::Socket(server, None), Mode::Tcp(observer)) => {
            let server = Metered::server(server, log);
            match observer {
                None => stream.relay(server),
                observer => stream.relay(Observed::server(server, observer)),
            }
        }
        (Down::Socket(socket, unread), Upstream::Socket(server, permit), Mode::Tcp(observer)) => {
            let client = Observed::client(client(socket, unread), observer);
            let relay = culvert_net::relay(client, server, limits.clone()).map(move |result| {
                drop(permit);
                result.map_err(Error::SocketRelay)
            });
            return relay.boxed_local().right_future();
        }
        (
            Down::Socket(socket, unread),
            Upstream::Socket(server, None),
            Mode::Http(http, observer),
        ) => {
            let client = Observed::client(client(socket, unread), observer);
            let relay =
                culvert_http::serve(client, server, limits.clone(), http.policy, http.context);
            return relay.map_err(Error::Http).boxed_local().right_future();
        }
        (Down::Stream(stream), Upstream::Socket(server, None), Mode::Http(http, None)) => {
            let (server, task) =
                culvert_http::inspect(server, limits.clone(), http.policy, http.context);
            let stream = stream.relay(Metered::server(server, log));
            let relay = async move {
                // The stream may outlast an orderly end, to deliver the last response.
                task.await.map_err(Error::Http)?;
                stream.await.map_err(Error::StreamRelay)
            };
            return relay.boxed_local().right_future();
        }
        _ => return ready(Err(Error::Unrelayable)).boxed_local().right_future(),
    };
    in_tunnel.map_err(Error::StreamRelay).left_future()
}
