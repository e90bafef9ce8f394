//! One connection to a provider, and the task that drives it.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use culvert_net::Io;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::check::REPLY_BYTES;

/// How long a connection that nobody holds any more has to close in good order.
const CLOSE_TIME: Duration = Duration::from_secs(2);
const REPLY_HEADERS: usize = 512;

/// Opens a connection, or says why it cannot.
pub type Dial = LocalBoxFuture<'static, Result<Transport, String>>;

/// An open byte stream to a provider.
pub struct Transport {
    /// The stream.
    pub io: Box<dyn Io>,
    /// Holds whatever carries or counts the stream. It is awaited once `io` has been dropped.
    pub closed: LocalBoxFuture<'static, ()>,
}

pub(crate) type Http1Sender = http1::SendRequest<Empty<Bytes>>;
pub(crate) type Http2Sender = h2::client::SendRequest<Bytes>;

/// Runs a connection until it closes.
type Driver = LocalBoxFuture<'static, ()>;

/// Dials in a task of its own, so that the calls which share a connection can each give up alone.
/// The task ends soon after the guard is dropped.
fn open<S: 'static>(
    dial: Dial,
    handshake: impl AsyncFnOnce(Box<dyn Io>) -> Result<(S, Driver), String> + 'static,
) -> (impl Future<Output = Result<S, String>>, DropGuard) {
    let ((opened, outcome), released) = (oneshot::channel(), CancellationToken::new());
    let guard = released.clone().drop_guard();
    let run = async move {
        let started = async {
            let Transport { io, closed } = dial.await?;
            Ok((handshake(io).await?, closed))
        };
        match started.await {
            Ok(((sender, driver), closed)) => {
                drop(opened.send(Ok(sender)));
                driver.await;
                closed.await;
            }
            Err(why) => drop(opened.send(Err(why))),
        }
    };
    spawn_local(async move {
        tokio::select! {
            () = run => {}
            () = released.cancelled().then(|()| sleep(CLOSE_TIME)) => {}
        }
    });
    let outcome = outcome.map(|sent| sent.unwrap_or_else(|_| Err("the proxy is stopping".into())));
    (outcome, guard)
}

/// A connection that carries one call at a time.
pub(crate) struct Http1 {
    pub(crate) sender: Http1Sender,
    _guard: DropGuard,
}

impl Http1 {
    pub(crate) async fn open(dial: Dial) -> Result<Self, String> {
        let (sender, _guard) = open(dial, async |io| {
            let mut builder = http1::Builder::new();
            builder.max_buf_size(REPLY_BYTES).max_headers(REPLY_HEADERS);
            let (sender, driver) = builder
                .handshake(TokioIo::new(io))
                .await
                .map_err(|it| causes(&it))?;
            Ok((sender, driver.map(drop).boxed_local()))
        });
        Ok(Self {
            sender: sender.await?,
            _guard,
        })
    }
}

/// A connection that calls share, from the moment that it is dialled.
pub(crate) struct Http2 {
    pub(crate) sender: Shared<LocalBoxFuture<'static, Result<Http2Sender, String>>>,
    _guard: DropGuard,
}

impl Http2 {
    pub(crate) fn open(dial: Dial) -> Self {
        let (sender, _guard) = open(dial, async |io| {
            let mut builder = h2::client::Builder::new();
            builder
                .enable_push(false)
                .max_header_list_size(REPLY_BYTES as u32);
            let (sender, driver) = builder.handshake(io).await.map_err(|it| causes(&it))?;
            Ok((sender, driver.map(drop).boxed_local()))
        });
        Self {
            sender: sender.boxed_local().shared(),
            _guard,
        }
    }
}

/// An error and its sources, on one line.
pub(crate) fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
