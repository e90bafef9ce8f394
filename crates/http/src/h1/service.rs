//! One HTTP/1 request: through the filters, and then to the application and back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use http::header::{CONNECTION, EXPECT};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use hyper::body::Incoming;

use super::body::{BodySource, Progress, RelayedBody, RequestBody, ResponseBody};
use super::upstream::{Upstream, UpstreamError};
use super::writer::{ExtraWrites, encode_informational};
use crate::local_reply::LocalReply;
use crate::manager::{ActiveRequest, ConnectionManager};

/// The service that hyper calls for each request of one connection.
pub(super) struct ProxyService {
    pub(super) manager: Rc<ConnectionManager>,
    pub(super) upstream: Upstream,
    pub(super) progress: Rc<Progress>,
    /// The request whose response is being relayed, kept so that a change of policy can cut it.
    pub(super) active: RefCell<Option<ActiveRequest>>,
    pub(super) upgraded: Cell<bool>,
    /// The 1xx responses that have just arrived. hyper's callback must be `Sync`.
    pub(super) informational: Arc<Mutex<Vec<u8>>>,
    pub(super) to_downstream: Rc<RefCell<ExtraWrites>>,
}

impl ProxyService {
    /// Runs the filters at once, so that hyper knows whether a refused body is left unread by the
    /// time it writes the reply. An error resets the connection.
    pub(super) fn call(
        self: Rc<Self>,
        request: Request<Incoming>,
        _raw_head: Vec<u8>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, UpstreamError>> {
        self.progress.responding.set(true);
        let (mut head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        let started = self.manager.start_request(&mut head, has_body);
        let started = started.map(|active| (active, self.prepare(head, body)));
        async move {
            let mut response = match started {
                Ok((active, request)) => {
                    let response = self.forward(&active, request).await?;
                    self.active.replace(Some(active));
                    response
                }
                Err(response) => response.map(BodySource::Local),
            };
            // A client that was never told to continue may or may not send its body.
            let last = self.manager.is_draining() || self.progress.is_awaiting_continue();
            if last && !self.upgraded.get() {
                response
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(response.map(|source| ResponseBody {
                source,
                progress: self.progress.clone(),
            }))
        }
    }

    pub(super) fn pass_on_informational(&self, is_downstream_blocked: bool) {
        if let Ok(mut responses) = self.informational.lock()
            && !responses.is_empty()
        {
            let responses = std::mem::take(&mut *responses);
            self.to_downstream
                .borrow_mut()
                .add_informational(responses, is_downstream_blocked);
        }
    }

    fn prepare(&self, mut head: Parts, body: Incoming) -> Request<RequestBody> {
        if head.uri.authority().is_some() {
            head.uri = head
                .uri
                .path_and_query()
                .cloned()
                .map(Uri::from)
                .unwrap_or_default();
        }
        let expects = !body.is_end_stream()
            && head.version == Version::HTTP_11
            && (head.headers.get(EXPECT))
                .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        let body = RelayedBody::new(body, Some(&self.upstream.extra_writes));
        let upload = RequestBody::new(body, self.progress.clone(), self.manager.clone());
        let mut request = Request::from_parts(head, upload);
        let awaiting = expects.then(|| Arc::new(AtomicBool::new(true)));
        // An HTTP/1.0 client would take a 1xx response for the final one.
        if request.version() == Version::HTTP_11 {
            let (awaiting, arrived) = (awaiting.clone(), self.informational.clone());
            hyper::ext::on_informational(&mut request, move |response| match &awaiting {
                Some(awaiting) if response.status() == StatusCode::CONTINUE => {
                    awaiting.store(false, Ordering::Relaxed);
                }
                _ => {
                    if let Ok(mut arrived) = arrived.lock() {
                        encode_informational(response.status(), response.headers(), &mut arrived);
                    }
                }
            });
        }
        self.progress.awaiting_continue.replace(awaiting);
        request
    }

    async fn forward(
        &self,
        active: &ActiveRequest,
        request: Request<RequestBody>,
    ) -> Result<Response<BodySource>, UpstreamError> {
        let to_downstream = (request.version() == Version::HTTP_11).then_some(&self.to_downstream);
        let response = self.upstream.send(request, &self.manager).await;
        let reply = match response.map(Response::into_parts) {
            Ok((head, body)) => match active.on_response(&head) {
                Ok(()) => {
                    self.upgraded
                        .set(head.status == StatusCode::SWITCHING_PROTOCOLS);
                    let body = BodySource::Upstream(RelayedBody::new(body, to_downstream));
                    return Ok(Response::from_parts(head, body));
                }
                Err(reply) => reply,
            },
            // The client's own body failed.
            Err(UpstreamError::Exchange(error)) if error.is_user() => LocalReply::BAD_REQUEST,
            Err(UpstreamError::Exchange(error)) if error.is_parse() => {
                self.manager.filters().on_upstream_error(&error);
                LocalReply::BAD_GATEWAY
            }
            // Most likely its keep-alive timeout crossed the request. Clients know to retry when a
            // used connection dies on them, but not when they get a 503.
            Err(error @ UpstreamError::Exchange(_)) if self.upstream.has_answered() => {
                return Err(error);
            }
            Err(error) => {
                self.manager.filters().on_upstream_error(&error);
                LocalReply::UNAVAILABLE
            }
        };
        let mut response = active.local_reply(reply).map(BodySource::Local);
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(response)
    }
}
