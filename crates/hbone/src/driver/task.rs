//! Runs a tunnel's turns on tokio.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::task::{coop, yield_now};
use tokio::time::{Sleep, sleep_until};
use tracing::{Span, debug_span};

use super::scratch::with_scratch;
use super::tunnel::Turn;
use super::{SharedTunnel, StreamHandle};
use crate::{Request, TunnelError};

/// Drives a tunnel until it and its streams have ended, and returns why it ended.
pub(crate) async fn drive(
    tunnel: SharedTunnel,
    mut on_request: impl FnMut(StreamHandle, Request),
) -> TunnelError {
    let guard = AbortOnDrop(tunnel);
    let tunnel = &guard.0;
    let mut timer = pin!(sleep_until(tunnel.borrow().state.h2.deadline().into()));
    let mut span = Span::none();

    loop {
        let turns = poll_fn(|cx| {
            // The level can be raised while a tunnel is open, and that may be for days.
            if span.is_disabled() {
                span = debug_span!(target: "tunnel", "hbone", tunnel = tunnel.borrow().id);
            }
            let now = Instant::now();
            let turn = span
                .in_scope(|| with_scratch(|scratch| tunnel.borrow_mut().turn(cx, scratch, now)));

            let requests = mem::take(&mut tunnel.borrow_mut().requests);
            for (id, request) in requests {
                on_request(StreamHandle::new(tunnel.clone(), id), *request);
            }

            match turn {
                Turn::Idle => poll_timer(timer.as_mut(), tunnel.borrow().state.deadline(), cx)
                    .map(|()| Turn::Busy),
                _ => Poll::Ready(turn),
            }
        });

        // A turn bounds its own work. tokio's budget would cut it at 128 socket operations, and
        // split the one write.
        if coop::unconstrained(turns).await == Turn::Finished {
            let error = tunnel.borrow().state.error.as_deref().cloned();
            return error.unwrap_or(TunnelError::Closed);
        }
        // Unlike a wake-up of this task, this lets the runtime poll for other sockets first.
        yield_now().await;
    }
}

/// Ready when a turn is due. The timer is only ever moved earlier: waking early is cheaper than
/// moving it in every turn.
fn poll_timer(
    mut timer: Pin<&mut Sleep>,
    deadline: Option<Instant>,
    cx: &mut Context<'_>,
) -> Poll<()> {
    let Some(deadline) = deadline else {
        return Poll::Pending;
    };
    if timer.is_elapsed() || deadline < timer.deadline().into_std() {
        timer.as_mut().reset(deadline.into());
    }
    timer.poll(cx)
}

/// Resets every stream if the task is dropped, so that none waits for a turn that will not come.
struct AbortOnDrop(SharedTunnel);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.borrow_mut().abort();
    }
}
