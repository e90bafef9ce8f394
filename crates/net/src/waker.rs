//! Helpers for futures that are written by hand.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

/// Remembers the current task in `slot`.
#[inline]
pub fn park(slot: &mut Option<Waker>, cx: &Context<'_>) {
    match slot {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *slot = Some(cx.waker().clone()),
    }
}

/// Wakes the task remembered in `slot`, if there is one.
#[inline]
pub fn unpark(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}

/// Has the current task polled once more, so that it finds a connection it has not seen yet.
pub async fn poll_again() {
    poll_fn(|cx| {
        cx.waker().wake_by_ref();
        Poll::Ready(())
    })
    .await;
}
