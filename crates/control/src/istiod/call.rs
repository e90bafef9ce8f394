//! One gRPC call, on a connection of its own.
//!
//! tonic's client is not used. It would keep a buffer as large as the whole mesh after the first push.

use culvert_istio_api::grpc::{self, Deframer};
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};
use prost::Message;
use tokio::sync::mpsc;
use tonic::{Code, Status};

use super::{CallError, Endpoint};
use crate::client::{self, RequestBody};

impl Endpoint {
    /// Sends one message, and reads one of up to `limit` bytes.
    pub(crate) async fn unary<R: Message + Default>(
        &self,
        path: &'static str,
        request: &impl Message,
        limit: usize,
    ) -> Result<R, CallError> {
        let (sender, requests) = mpsc::channel(1);
        let _ = sender.try_send(grpc::frame(request));
        drop(sender);
        let mut responses = self.stream(path, requests, limit).await?;
        let response = responses.next().await?.ok_or(CallError::Truncated)?;
        // The status comes last, and can still say that the call failed.
        while responses.next().await?.is_some() {}
        Ok(R::decode(response)?)
    }

    /// Sends framed `requests` as they come. istiod answers only once it has had the first.
    pub(crate) async fn stream(
        &self,
        path: &'static str,
        requests: mpsc::Receiver<Bytes>,
        limit: usize,
    ) -> Result<Responses, CallError> {
        let mut request = Request::new(RequestBody(requests));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.address.uri(path);
        *request.headers_mut() = self.call_headers()?;
        let response = self.connect().await?.send_request(request).await;
        let response = response.map_err(|error| match self.address.is_tls() {
            true => CallError::Http(error),
            false => CallError::PlainHttp(error),
        })?;
        if response.status() != StatusCode::OK {
            return Err(CallError::NotGrpc(response.status()));
        }
        Ok(Responses {
            complete: is_complete(response.headers())?,
            body: response.into_body(),
            unread: Bytes::new(),
            deframer: Deframer::new(limit),
        })
    }

    fn call_headers(&self) -> Result<HeaderMap, CallError> {
        let mut headers = self.headers.clone();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert(USER_AGENT, client::AGENT);
        // The token obtains certificates, so it never crosses a network in the clear.
        if let Some(token) = self.token.as_ref().filter(|_| self.address.is_private()) {
            headers.insert(AUTHORIZATION, token.header()?);
        }
        Ok(headers)
    }
}

/// The messages that the server sends, still encoded.
pub(crate) struct Responses {
    body: Incoming,
    unread: Bytes,
    deframer: Deframer,
    complete: bool,
}

impl Responses {
    /// `None` once the server has ended the call with success.
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, CallError> {
        while !self.complete {
            if let Some(message) = self.deframer.read(&mut self.unread)? {
                return Ok(Some(message));
            }
            let frame = self.body.frame().await.ok_or(CallError::Truncated)??;
            if let Some(trailers) = frame.trailers_ref() {
                self.complete = is_complete(trailers)?;
            }
            self.unread = frame.into_data().unwrap_or_default();
        }
        if self.deframer.is_inside_message() {
            return Err(CallError::Truncated);
        }
        Ok(None)
    }
}

fn is_complete(headers: &HeaderMap) -> Result<bool, CallError> {
    let mut headers = headers.clone();
    // tonic trusts this one to be base64.
    headers.remove("grpc-status-details-bin");
    match Status::from_header_map(&headers) {
        None => Ok(false),
        Some(status) if status.code() == Code::Ok => Ok(true),
        Some(status) => Err(CallError::Status(status.code(), status.message().into())),
    }
}
