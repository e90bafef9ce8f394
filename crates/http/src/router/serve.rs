//! One caller's connection, from its first request to its end.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use culvert_net::Io;
use futures_util::{FutureExt, StreamExt};
use http::Version;

use super::connection::{Connection, Context, Resolver};
use super::downstream;
use crate::Error;

/// Serves the requests that a caller sends on `io`, in this `version` of HTTP.
///
/// After an error, or if the future is dropped, the caller must be reset.
pub async fn route(
    io: impl Io,
    version: Version,
    context: Context<impl Resolver>,
) -> Result<(), Error> {
    let (connection, updates, drain) = Connection::new(context);
    let mut serving = match version {
        Version::HTTP_2 => downstream::h2::serve(io, &connection).boxed_local(),
        _ => downstream::h1::serve(Box::new(io), &connection).boxed_local(),
    };
    let mut updates = updates.fuse();
    let mut draining = pin!(drain.cancelled().fuse());
    let mut shed = pin!(connection.account.enforce());
    poll_fn(|cx| {
        // These come first, so that no request is judged by what has been replaced.
        while let Poll::Ready(Some(config)) = updates.poll_next_unpin(cx) {
            match config {
                Some(config) => connection.update(config),
                None => connection.is_draining.set(true),
            }
        }
        if draining.as_mut().poll(cx).is_ready() {
            connection.is_draining.set(true);
        }
        match serving.poll_unpin(cx) {
            Poll::Pending => shed.as_mut().poll(cx).map(|shed| Err(shed.into())),
            ended => ended,
        }
    })
    .await
}
