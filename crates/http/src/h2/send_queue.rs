//! Keeps h2's own queue of frames short.
//!
//! h2 queues whatever flow control allows, even for a socket that takes nothing, and each frame
//! costs it far more than a small payload. So data waits outside h2 while its socket is blocked.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use culvert_net::{BufferAccount, Charge};
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

/// About what h2 keeps for a queued frame, besides its payload.
const FRAME_OVERHEAD: usize = 256;

/// A stream's place among those that wait for a [`SendQueue`].
pub(super) type Waiter = Option<Pin<Box<OwnedNotified>>>;

/// The sending side of one HTTP/2 connection.
pub(super) struct SendQueue {
    /// What h2 has been given since it last wrote all that it had.
    queued: Cell<usize>,
    charge: RefCell<Charge>,
    is_blocked: Cell<bool>,
    cleared: Arc<Notify>,
}

impl SendQueue {
    pub(super) fn new(account: &Rc<BufferAccount>) -> Rc<Self> {
        Rc::new(Self {
            queued: Cell::new(0),
            charge: account.charge(0).into(),
            is_blocked: Cell::new(false),
            cleared: Arc::default(),
        })
    }

    /// Takes the state of the socket, each time that h2 has had its turn to write.
    pub(super) fn update(&self, is_blocked: bool) {
        if !is_blocked {
            self.queued.set(0);
        }
        self.charge.borrow_mut().set(self.queued.get());
        if self.is_blocked.replace(is_blocked) && !is_blocked {
            self.cleared.notify_waiters();
        }
    }

    pub(super) fn poll_clear(&self, cx: &mut Context<'_>, waiter: &mut Waiter) -> Poll<()> {
        while self.is_blocked.get() {
            let cleared =
                waiter.get_or_insert_with(|| Box::pin(self.cleared.clone().notified_owned()));
            ready!(cleared.as_mut().poll(cx));
            *waiter = None;
        }
        Poll::Ready(())
    }

    /// Notes a frame of `len` bytes that h2 has been given.
    pub(super) fn note_frame(&self, len: usize) {
        self.queued.update(|sum| sum + len + FRAME_OVERHEAD);
    }
}
