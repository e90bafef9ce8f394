//! Runs a tunnel's turns on tokio.

use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::task::{coop, yield_now};
use tokio::time::{Sleep, sleep_until};

use super::{Handle, Shared, Turn};
use crate::buffer::with_scratch;
use crate::{FlowError, Request, TunnelError};

/// Drives a tunnel until it and its flows have ended, and returns why it ended.
pub(crate) async fn drive(
    tunnel: Shared,
    mut on_request: impl FnMut(Handle, Request),
) -> TunnelError {
    let guard = CutOnDrop(tunnel);
    let tunnel = &guard.0;
    let mut timer = pin!(sleep_until(tunnel.borrow().session.deadline().into()));

    loop {
        let turns = poll_fn(|cx| {
            let now = Instant::now();
            let turn = with_scratch(|scratch| tunnel.borrow_mut().turn(cx, scratch, now));

            let requests = mem::take(&mut tunnel.borrow_mut().requests);
            for (id, request) in requests {
                on_request(Handle::new(tunnel.clone(), id), *request);
            }

            match turn {
                Turn::Idle => {
                    poll_timer(timer.as_mut(), tunnel.borrow().deadline(), cx).map(|()| Turn::Busy)
                }
                _ => Poll::Ready(turn),
            }
        });

        // A turn bounds its own work. tokio's budget would cut it at 128 socket operations, and
        // split the one write.
        if coop::unconstrained(turns).await == Turn::Finished {
            let tunnel = tunnel.borrow();
            return tunnel
                .end
                .as_ref()
                .map_or(TunnelError::Closed, |(error, _)| (**error).clone());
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

/// Resets every flow if the driver is dropped, so that none waits for a turn that will not come.
struct CutOnDrop(Shared);

impl Drop for CutOnDrop {
    fn drop(&mut self) {
        let tunnel = &mut *self.0.borrow_mut();
        let (error, _) = tunnel
            .end
            .get_or_insert((Arc::new(TunnelError::Closed), Instant::now()));
        for flow in tunnel.flows.values_mut() {
            flow.fail(FlowError::Tunnel(error.clone()), &mut tunnel.session);
        }
        tunnel.session.go_away(None);
        tunnel.transport = None;
    }
}
