//! HBONE: TCP streams carried as HTTP/2 CONNECT requests over mutual TLS 1.3.

use std::task::{Context, Waker};

mod endpoint;
mod pipe;

pub use endpoint::Endpoint;
pub use pipe::Pipe;

/// Remembers the current task in `slot`.
fn park(slot: &mut Option<Waker>, cx: &Context<'_>) {
    match slot {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *slot = Some(cx.waker().clone()),
    }
}

/// Wakes the task remembered in `slot`, if there is one.
fn unpark(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}
