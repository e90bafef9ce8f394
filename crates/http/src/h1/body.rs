//! The two bodies of an HTTP/1 exchange, which tell the connection when they are done with.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::writer::ExtraWrites;
use crate::manager::ConnectionManager;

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

/// A body whose trailers go round hyper, through the [`ExtraWrites`] of the side that it is sent to.
pub(super) struct RelayedBody {
    body: Incoming,
    /// `None` if that side cannot take trailers.
    extra_writes: Option<Rc<RefCell<ExtraWrites>>>,
    had_trailers: bool,
}

impl RelayedBody {
    pub(super) fn new(body: Incoming, extra_writes: Option<&Rc<RefCell<ExtraWrites>>>) -> Self {
        Self {
            body,
            extra_writes: extra_writes.cloned(),
            had_trailers: false,
        }
    }

    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        edit_trailers: impl FnOnce(&mut HeaderMap),
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(extra_writes) = &self.extra_writes else {
            return Pin::new(&mut self.body).poll_frame(cx);
        };
        if !self.had_trailers {
            let mut frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
            let Some(trailers) = frame.iter_mut().flatten().find_map(Frame::trailers_mut) else {
                return Poll::Ready(frame);
            };
            edit_trailers(trailers);
            extra_writes.borrow_mut().add_trailers(trailers);
            self.had_trailers = true;
        }
        extra_writes.borrow().poll_end().map(|()| None)
    }
}

/// A request body on its way to the application.
pub(super) struct RequestBody {
    relayed: RelayedBody,
    progress: Rc<Progress>,
    manager: Rc<ConnectionManager>,
}

impl RequestBody {
    pub(super) fn new(
        relayed: RelayedBody,
        progress: Rc<Progress>,
        manager: Rc<ConnectionManager>,
    ) -> Self {
        progress.uploading.set(true);
        Self {
            relayed,
            progress,
            manager,
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if self.progress.is_awaiting_continue() {
            return Poll::Pending;
        }
        let Self {
            relayed, manager, ..
        } = &mut *self;
        relayed.poll_frame(cx, |trailers| manager.on_request_trailers(trailers))
    }

    fn is_end_stream(&self) -> bool {
        self.relayed.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.relayed.body.size_hint()
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        self.progress.uploading.set(false);
    }
}

/// A response body on its way to the client.
pub(super) struct ResponseBody {
    pub(super) source: BodySource,
    pub(super) progress: Rc<Progress>,
}

pub(super) enum BodySource {
    Upstream(RelayedBody),
    Local(Bytes),
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut self.source {
            BodySource::Upstream(relayed) => relayed.poll_frame(cx, |_| ()),
            BodySource::Local(text) if text.is_empty() => Poll::Ready(None),
            BodySource::Local(text) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            BodySource::Upstream(relayed) => relayed.body.is_end_stream(),
            BodySource::Local(text) => text.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            BodySource::Upstream(relayed) => relayed.body.size_hint(),
            BodySource::Local(text) => SizeHint::with_exact(text.len() as u64),
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.progress.responding.set(false);
    }
}
