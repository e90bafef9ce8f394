//! An inspected HTTP/2 connection.
//!
//! This uses h2, hyper's HTTP/2 layer, directly. That passes on reset codes and 1xx responses as
//! they came, and keeps the connection and all its streams in one task.

mod application;
mod pipe;
mod stream;
mod warden;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use culvert_hbone::Endpoint;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::Builder;
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::application::Application;
use self::warden::{Allowance, Warden};
use super::link::Link;
use super::session::Session;
use super::{Error, limits};

pub(super) async fn serve<D: Endpoint>(
    session: Rc<Session>,
    client: Link<D>,
    application: Link<TcpStream>,
) -> Result<(), Error> {
    session.revoke_streams_singly();
    let application = Application::new(application);
    let allowance = Rc::new(Allowance::new());
    let mut connection = Builder::new()
        .max_concurrent_streams(limits::STREAMS)
        .max_pending_accept_reset_streams(limits::STREAMS as usize)
        .max_concurrent_reset_streams(limits::STREAMS as usize)
        .initial_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_header_list_size(limits::HEAD_BYTES as u32)
        .max_send_buffer_size(limits::STREAM_SEND_BYTES)
        .handshake::<_, Bytes>(Warden::new(client.clone(), allowance.clone()))
        .await?;

    let mut streams = FuturesUnordered::new();
    let mut going_away = false;
    let result = poll_fn(|cx| {
        application.drive(cx);
        if !going_away && (session.is_draining() || application.is_leaving()) {
            connection.graceful_shutdown();
            going_away = true;
        }
        while let Poll::Ready(accepted) = connection.poll_accept(cx) {
            let Some((request, respond)) = accepted.transpose()? else {
                return Poll::Ready(Ok(()));
            };
            streams.push(stream::serve(
                request,
                respond,
                &session,
                &application,
                &allowance,
            ));
        }
        while let Poll::Ready(Some(())) = streams.poll_next_unpin(cx) {}
        Poll::Pending
    })
    .await;

    drop((streams, connection));
    let close_client = async {
        // A client that broke the protocol should get to read the GOAWAY that says how.
        if !result.as_ref().is_err_and(h2::Error::is_io) {
            client.close().await;
        }
    };
    let _ = tokio::join!(
        timeout(limits::LINGER_TIME, application.close()),
        close_client
    );
    Ok(result?)
}
