//! Joins an accepted downstream to its upstream.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use culvert_hbone::StreamError;
use culvert_http::{Application, Context, Observed, Observer, Serve};
use culvert_mesh::Snapshot;
use culvert_net::{Pipe, RelayLimits};
use futures_util::FutureExt;
use futures_util::future::{Join, LocalBoxFuture, join};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::downstream::DownstreamIo;
use super::error::Error;
use super::guarded::Guarded;
use super::metered::Metered;
use super::upstream::Upstream;
use crate::accounts::Permit;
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
    /// Untouched, unless an HTTP request appears in them.
    Guarded,
    /// Request by request, each to an endpoint of its own.
    Routed(Router),
}

/// Serves the requests that it reads from the pipe.
pub(crate) type Router = Box<dyn FnOnce(Pipe) -> HttpTask>;

type HttpTask = LocalBoxFuture<'static, Result<(), culvert_http::Error>>;

/// What the HTTP filter chain needs besides the two sides.
pub(crate) struct HttpRelay {
    /// Has seen the snapshot that admitted the connection, and no later one.
    pub(crate) policy: watch::Receiver<Arc<Snapshot>>,
    pub(crate) context: Context,
}

impl Mode {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Tcp(_) | Self::Guarded => "tcp",
            Self::Http(..) | Self::Routed(_) => "http",
        }
    }
}

/// The socket of a client that is not in a tunnel.
pub(super) type ClientSocket = Observed<Metered<TcpStream>>;

/// Resolves when both directions have ended. Dropping it before then resets both sides.
///
/// Between a stream and a socket the tunnel's task moves the bytes, and this is only a handle. The
/// other cases are boxed, so that they do not enlarge the task of every connection.
pub(crate) enum Relay {
    Stream(culvert_hbone::Relay),
    Boxed(Box<BoxedRelay>),
}

pub(crate) enum BoxedRelay {
    /// With the server's permit, unless it was counted with the client.
    Sockets(
        culvert_net::Relay<ClientSocket>,
        #[expect(dead_code, reason = "it is only held")] Option<Permit>,
    ),
    InspectedSocket(Serve<ClientSocket>),
    /// The inspection's task, until it has ended.
    InspectedStream(Option<HttpTask>, culvert_hbone::Relay),
    /// The same for a router's task.
    RoutedStream(Option<HttpTask>, culvert_hbone::Relay),
    /// The client's stream and the server's, which have a pipe between them.
    Streams(Join<culvert_hbone::Relay, culvert_hbone::Relay>),
    /// See [`Error::Unrelayable`].
    Impossible,
}

/// Joins the two sides.
pub(crate) fn relay(
    downstream: DownstreamIo,
    upstream: Upstream,
    mode: Mode,
    limits: &Arc<RelayLimits>,
    log: &Rc<ConnectionLog>,
) -> Relay {
    use DownstreamIo as Down;
    let client = |socket, unread| Metered::client(socket, log).starting_with(unread);
    Relay::Stream(match (downstream, upstream, mode) {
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
            let relay = culvert_net::relay(client, server, limits.clone());
            return Relay::Boxed(BoxedRelay::Sockets(relay, permit).into());
        }
        (downstream, Upstream::Socket(server, None), Mode::Http(http, observer)) => {
            let application = Application::Dialled(server);
            return relay_inspected(downstream, application, (http, observer), limits, log);
        }
        (Down::Stream(stream), Upstream::Socket(server, None), Mode::Guarded) => {
            stream.relay(Metered::server(Guarded::new(server), log))
        }
        (
            Down::Stream(stream),
            Upstream::Stream(server, _),
            mode @ (Mode::Tcp(None) | Mode::Guarded),
        ) => {
            let (near, far) = Pipe::pair();
            let stream = match mode {
                Mode::Guarded => stream.relay(Metered::server(Guarded::new(near), log)),
                _ => stream.relay(Metered::server(near, log)),
            };
            // The pipe passes a reset on, behind the bytes that came before it.
            return Relay::Boxed(BoxedRelay::Streams(join(stream, server.relay(far))).into());
        }
        (Down::Stream(stream), Upstream::Pooled, Mode::Routed(router)) => {
            let (near, far) = Pipe::pair();
            let stream = stream.relay(Metered::server(near, log));
            return Relay::Boxed(BoxedRelay::RoutedStream(Some(router(far)), stream).into());
        }
        _ => return Relay::Boxed(BoxedRelay::Impossible.into()),
    })
}

/// Joins the two sides through the HTTP filter chain.
pub(crate) fn relay_inspected(
    downstream: DownstreamIo,
    application: Application,
    (http, observer): (HttpRelay, Option<Box<Observer>>),
    limits: &Arc<RelayLimits>,
    log: &Rc<ConnectionLog>,
) -> Relay {
    let (server, task) =
        culvert_http::inspect(application, limits.clone(), http.policy, http.context);
    Relay::Boxed(Box::new(match (downstream, observer) {
        (DownstreamIo::Socket(socket, unread), observer) => {
            let client = Metered::client(socket, log).starting_with(unread);
            let client = Observed::client(client, observer);
            BoxedRelay::InspectedSocket(culvert_http::serve(client, (server, task)))
        }
        (DownstreamIo::Stream(stream), None) => {
            let stream = stream.relay(Metered::server(server, log));
            BoxedRelay::InspectedStream(Some(task.boxed_local()), stream)
        }
        (DownstreamIo::Stream(_), Some(_)) => BoxedRelay::Impossible,
    }))
}

/// To HTTP, the end of a stream's tunnel is only a reset.
fn cause(
    error: culvert_http::Error,
    stream: &mut (impl Future<Output = Result<(), StreamError>> + Unpin),
    cx: &mut task::Context<'_>,
) -> Error {
    match stream.poll_unpin(cx) {
        Poll::Ready(Err(cause @ StreamError::Tunnel(_))) => Error::StreamRelay(cause),
        _ => Error::Http(error),
    }
}

impl Future for Relay {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let boxed = match self.get_mut() {
            Self::Stream(stream) => return stream.poll_unpin(cx).map_err(Error::StreamRelay),
            Self::Boxed(boxed) => &mut **boxed,
        };
        match boxed {
            BoxedRelay::Sockets(relay, _) => relay.poll_unpin(cx).map_err(Error::SocketRelay),
            BoxedRelay::InspectedSocket(relay) => relay.poll_unpin(cx).map_err(Error::Http),
            BoxedRelay::InspectedStream(inspection, stream) => {
                // The stream may outlast an orderly end, to deliver the last response.
                if let Some(task) = inspection {
                    ready!(task.poll_unpin(cx)).map_err(|error| cause(error, stream, cx))?;
                    *inspection = None;
                }
                stream.poll_unpin(cx).map_err(Error::StreamRelay)
            }
            BoxedRelay::RoutedStream(routing, stream) => {
                if let Some(task) = routing
                    && task
                        .poll_unpin(cx)
                        .map_err(|error| cause(error, stream, cx))?
                        .is_ready()
                {
                    *routing = None;
                }
                // The task does not see a reset that is behind bytes which it has no room for.
                ready!(stream.poll_unpin(cx)).map_err(Error::StreamRelay)?;
                routing
                    .as_ref()
                    .map_or(Poll::Ready(Ok(())), |_| Poll::Pending)
            }
            BoxedRelay::Streams(both) => (both.poll_unpin(cx))
                .map(|(client, server)| client.and(server).map_err(Error::StreamRelay)),
            BoxedRelay::Impossible => Poll::Ready(Err(Error::Unrelayable)),
        }
    }
}
