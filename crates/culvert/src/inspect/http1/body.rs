//! The two bodies of an HTTP/1 exchange, which tell the connection when they are done with.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use crate::inspect::session::Session;

/// How far the current exchange has come. One task polls everything that looks at it.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) uploading: Cell<bool>,
    pub(super) responding: Cell<bool>,
    /// Raised while the client waits for the application's `100 Continue`. hyper passes that on as
    /// soon as the body is polled, so until then it is not.
    pub(super) awaiting_continue: RefCell<Option<Arc<AtomicBool>>>,
}

impl Progress {
    pub(super) fn is_awaiting_continue(&self) -> bool {
        self.awaiting_continue
            .borrow()
            .as_ref()
            .is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

/// A request body on its way to the application.
pub(super) struct Upload {
    body: Incoming,
    progress: Rc<Progress>,
    session: Rc<Session>,
}

impl Upload {
    pub(super) fn new(body: Incoming, progress: Rc<Progress>, session: Rc<Session>) -> Self {
        progress.uploading.set(true);
        Self {
            body,
            progress,
            session,
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if self.progress.is_awaiting_continue() {
            return Poll::Pending;
        }
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &mut frame
            && let Some(trailers) = frame.trailers_mut()
        {
            self.session.scrub(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.progress.uploading.set(false);
    }
}

/// A response body on its way to the client.
pub(super) struct Download {
    pub(super) source: Source,
    pub(super) progress: Rc<Progress>,
}

pub(super) enum Source {
    Application(Incoming),
    Proxy(Bytes),
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut self.source {
            Source::Application(body) => Pin::new(body).poll_frame(cx),
            Source::Proxy(text) if text.is_empty() => Poll::Ready(None),
            Source::Proxy(text) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Application(body) => body.is_end_stream(),
            Source::Proxy(text) => text.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Application(body) => body.size_hint(),
            Source::Proxy(text) => SizeHint::with_exact(text.len() as u64),
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.progress.responding.set(false);
    }
}
