//! The life of an HTTP/2 connection: accept its streams, poll them, and close both sides.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use culvert_net::{BufferedIo, Io, Limit};
use culvert_proto::h2::{FloodGuard, FrameScanner};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::Reason;
use h2::server::Builder;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::guarded_io::GuardedIo;
use super::send_queue::SendQueue;
use super::stream;
use super::trailers::{BlockSizeReader, H2_LIST_BYTES, LargeBlocks};
use super::upstream::Upstream;
use crate::manager::ConnectionManager;
use crate::{Error, limits};

pub(crate) async fn serve<D: Io>(
    manager: Rc<ConnectionManager>,
    downstream: BufferedIo<D>,
    upstream: BufferedIo<TcpStream>,
) -> Result<(), Error> {
    manager.account.is_any_write_progress.set(false);
    let upstream = Upstream::new(upstream);
    let flood_guard = Rc::new(RefCell::new(FloodGuard::new(Instant::now())));
    let send_queue = SendQueue::new(&manager.account);
    let large_blocks = Rc::<LargeBlocks>::default();
    let reader = BlockSizeReader::new(
        downstream.clone(),
        FrameScanner::of_client(),
        large_blocks.clone(),
    );
    let mut connection = Builder::new()
        .max_concurrent_streams(limits::STREAMS)
        .max_pending_accept_reset_streams(limits::STREAMS as usize)
        .max_concurrent_reset_streams(limits::STREAMS as usize)
        .initial_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_header_list_size(H2_LIST_BYTES)
        .max_send_buffer_size(limits::STREAM_SEND_BYTES)
        .handshake::<_, Bytes>(GuardedIo::new(
            tokio::io::join(reader, downstream.clone()),
            flood_guard.clone(),
            &manager.account,
        ))
        .await?;

    let mut streams = FuturesUnordered::new();
    let (mut going_away, mut answered) = (false, 0);
    let result: Result<(), h2::Error> = poll_fn(|cx| {
        upstream.drive(cx);
        if !going_away && (manager.is_draining() || upstream.is_going_away()) {
            connection.graceful_shutdown();
            going_away = true;
        }
        while let Poll::Ready(accepted) = connection.poll_accept(cx) {
            let Some((request, respond)) = accepted.transpose()? else {
                return Poll::Ready(Ok(()));
            };
            answered += 1;
            streams.push(stream::serve(
                request,
                respond,
                &manager,
                &upstream,
                &flood_guard,
                &send_queue,
                &large_blocks,
            ));
        }
        let is_blocked = downstream.side().blocked;
        send_queue.update(is_blocked);
        // h2 turns some requests away without a word to us. Unless it is blocked, it has dealt with
        // all that it has read.
        while !is_blocked && answered < flood_guard.borrow().requests() {
            answered += 1;
            if streams.len() >= limits::STREAMS as usize {
                manager.account.hit(Limit::Streams);
            } else if !going_away {
                manager
                    .filters()
                    .on_malformed(&"an HTTP/2 head that is too large or malformed");
            }
        }
        while let Poll::Ready(Some(())) = streams.poll_next_unpin(cx) {}
        Poll::Pending
    })
    .await;

    drop(connection);
    let ours = result.as_ref().err().filter(|error| error.is_library());
    match ours.and_then(h2::Error::reason) {
        Some(Reason::ENHANCE_YOUR_CALM) => manager.account.hit(Limit::FrameRate),
        Some(Reason::FRAME_SIZE_ERROR) => manager.account.hit(Limit::FrameSize),
        _ => {}
    }
    // A peer sends window updates for as long as it reads, and one that found the socket closed would
    // draw a reset that discards the rest.
    let linger_time = match ours {
        None => limits::WRITE_STALL_TIME,
        Some(_) => limits::LINGER_TIME,
    };
    let close_downstream = async {
        // A client that broke the protocol should get to read the GOAWAY that says how.
        if !result.as_ref().is_err_and(h2::Error::is_io) {
            downstream.close(linger_time).await;
        }
    };
    let close_upstream = async {
        // Streams end with the client, but for an upload that was answered early and has arrived whole.
        poll_fn(|cx| {
            upstream.drive(cx);
            while ready!(streams.poll_next_unpin(cx)).is_some() {}
            Poll::Ready(())
        })
        .await;
        upstream.close().await;
    };
    let _ = tokio::join!(timeout(linger_time, close_upstream), close_downstream);
    Ok(result?)
}
