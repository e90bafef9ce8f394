//! One HTTP/1 request: its verdict, and then the application's answer or ours.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::{CONNECTION, EXPECT, TE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use hyper::body::Incoming;

use super::application::{Application, Failure};
use super::body::{Download, Progress, Source, Upload};
use crate::inspect::refusal::{Asked, Refusal};
use crate::inspect::session::{Admitted, Session};

/// What the exchanges of one connection share.
pub(super) struct Exchanges {
    pub(super) session: Rc<Session>,
    pub(super) application: Application,
    pub(super) progress: Rc<Progress>,
    /// The request in progress, kept so that a change of policy can cut it.
    pub(super) admitted: RefCell<Option<Admitted>>,
    pub(super) upgraded: Cell<bool>,
}

impl Exchanges {
    /// Judges the request at once, so that hyper knows whether a refused body is left unread by the
    /// time it writes the refusal. An error resets the connection.
    pub(super) fn begin(
        self: Rc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Download>, Failure>> {
        self.progress.responding.set(true);
        let (mut head, body) = request.into_parts();
        let asked = Asked::of(&head);
        remove_added_te(&mut head.headers);
        let websocket = keep_only_websocket(&mut head, &body);
        let admitted = match head.uri.path().is_ascii() {
            true => self.session.judge(&mut head),
            false => Err(self.session.malformed(&"the path is not ASCII")),
        };
        let request = admitted.map(|admitted| {
            self.admitted.replace(Some(admitted));
            self.prepare(head, body)
        });
        async move {
            let mut response = match request {
                Ok(request) => self.forward(request, asked, websocket).await?,
                Err(refusal) => refusal.response(asked).map(Source::Proxy),
            };
            // A client that was never told to continue may or may not send its body.
            let last = self.session.is_draining() || self.progress.is_awaiting_continue();
            if last && !self.upgraded.get() {
                response
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(response.map(|source| Download {
                source,
                progress: self.progress.clone(),
            }))
        }
    }

    fn prepare(&self, mut head: Parts, body: Incoming) -> Request<Upload> {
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
            && is_only(&head.headers, EXPECT, "100-continue");
        let upload = Upload::new(body, self.progress.clone(), self.session.clone());
        let mut request = Request::from_parts(head, upload);
        let awaiting = expects.then(|| Arc::new(AtomicBool::new(true)));
        if let Some(awaiting) = awaiting.clone() {
            hyper::ext::on_informational(&mut request, move |response| {
                if response.status() == StatusCode::CONTINUE {
                    awaiting.store(false, Ordering::Relaxed);
                }
            });
        }
        self.progress.awaiting_continue.replace(awaiting);
        request
    }

    async fn forward(
        &self,
        request: Request<Upload>,
        asked: Asked,
        websocket: bool,
    ) -> Result<Response<Source>, Failure> {
        let refusal = match self.application.send(request, &self.session).await {
            Ok(response) if response.status() != StatusCode::SWITCHING_PROTOCOLS => {
                return Ok(response.map(Source::Application));
            }
            Ok(response) if websocket && is_only(response.headers(), UPGRADE, "websocket") => {
                self.upgraded.set(true);
                return Ok(response.map(Source::Application));
            }
            Ok(_) => {
                self.session
                    .application_failed(&"it switched to a protocol that was not offered");
                Refusal::BAD_GATEWAY
            }
            // The client's own body failed.
            Err(Failure::Exchange(error)) if error.is_user() => Refusal::BAD_REQUEST,
            Err(Failure::Exchange(error)) if error.is_parse() => {
                self.session.application_failed(&error);
                Refusal::BAD_GATEWAY
            }
            // Most likely its keep-alive timeout crossed the request. Clients know to retry when a
            // used connection dies on them, but not when they get a 503.
            Err(failure @ Failure::Exchange(_)) if self.application.has_answered() => {
                return Err(failure);
            }
            Err(failure) => {
                self.session.application_failed(&failure);
                Refusal::UNAVAILABLE
            }
        };
        let mut response = refusal.response(asked).map(Source::Proxy);
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(response)
    }
}

/// Takes out the last `TE`, which the guard put there.
fn remove_added_te(headers: &mut HeaderMap) {
    let http::header::Entry::Occupied(mut entry) = headers.entry(TE) else {
        return;
    };
    let mut own: Vec<_> = entry.iter().rev().skip(1).cloned().collect();
    match own.pop() {
        Some(first) => {
            entry.insert(first);
            own.into_iter().rev().for_each(|value| entry.append(value));
        }
        None => drop(entry.remove()),
    }
}

/// Withdraws every offer to upgrade but WebSocket's, and says whether that one stands. The others
/// (h2c, TLS, SPDY) carry further requests, which nobody would judge.
fn keep_only_websocket(head: &mut Parts, body: &Incoming) -> bool {
    if !head.headers.contains_key(UPGRADE) {
        return false;
    }
    let websocket = head.version == Version::HTTP_11
        && body.is_end_stream()
        && is_only(&head.headers, UPGRADE, "websocket");
    if !websocket {
        head.headers.remove(UPGRADE);
        head.headers.remove("http2-settings");
    }
    websocket
}

fn is_only(headers: &HeaderMap, name: http::HeaderName, expected: &str) -> bool {
    let mut values = headers.get_all(name).into_iter();
    values
        .next()
        .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(expected.as_bytes()))
        && values.next().is_none()
}
