//! The two directions of one gRPC call, and its status.

use bytes::Bytes;
use culvert_istio_api::grpc::Deframer;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderName, Response};
use prost::Message;

/// gRPC's status codes.
#[derive(Clone, Copy)]
pub(super) enum Code {
    Ok = 0,
    InvalidArgument = 3,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Unavailable = 14,
    Unauthenticated = 16,
}

pub(super) struct Requests {
    pub(super) body: RecvStream,
    pub(super) unread: Bytes,
    pub(super) deframer: Deframer,
}

impl Requests {
    pub(super) async fn next<M: Message + Default>(&mut self) -> Result<M, Code> {
        loop {
            let read = self.deframer.read(&mut self.unread);
            if let Some(message) = read.map_err(|_| Code::ResourceExhausted)? {
                return M::decode(message).map_err(|_| Code::InvalidArgument);
            }
            let data = self.body.data().await.and_then(Result::ok);
            self.unread = data.ok_or(Code::Unavailable)?;
            let _ = self.body.flow_control().release_capacity(self.unread.len());
        }
    }
}

/// Like gRPC's own server, it sends its headers with the first message.
pub(super) struct Responses {
    pub(super) respond: SendResponse<Bytes>,
    pub(super) body: Option<SendStream<Bytes>>,
}

impl Responses {
    pub(super) fn send(&mut self, framed: Bytes) {
        if self.body.is_none() {
            self.body = self.respond.send_response(head(), false).ok();
        }
        if let Some(body) = &mut self.body {
            let _ = body.send_data(framed, false);
        }
    }

    pub(super) fn end(mut self, code: Code) {
        let status = [(HeaderName::from_static("grpc-status"), (code as u16).into())];
        if let Some(mut body) = self.body {
            let _ = body.send_trailers(HeaderMap::from_iter(status));
        } else {
            let mut head = head();
            head.headers_mut().extend(status);
            let _ = self.respond.send_response(head, true);
        }
    }
}

pub(super) fn head() -> Response<()> {
    let head = Response::builder().header("content-type", "application/grpc");
    head.body(()).expect("a constant")
}
