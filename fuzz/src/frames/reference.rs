//! h2, with our limits, under an owner that does as ours does.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use culvert_proto::Role;
use culvert_proto::head::Head;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Method, Request, Response, StatusCode};

use super::script::{Effect, MAX_STREAMS, REQUESTS, WINDOW, note_refusals};
use crate::wire::{Socket, settle};

const CONNECTION_WINDOW: u32 = 16 << 20;

/// What the streams of a connection are for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Tunnel,
    Requests,
}

pub(super) struct Reference {
    purpose: Purpose,
    /// What it has written, which may be taken out.
    pub(super) sent: Vec<u8>,
    socket: Socket,
    side: Side,
    /// Dropping one would reset its stream.
    sending: Vec<SendStream<Bytes>>,
    receiving: Vec<RecvStream>,
}

enum Side {
    Server(Box<h2::server::Connection<Socket, Bytes>>),
    Client {
        connection: Box<h2::client::Connection<Socket, Bytes>>,
        unanswered: Vec<ResponseFuture>,
        /// Dropping it would close the connection.
        _requests: SendRequest<Bytes>,
    },
}

impl Reference {
    pub(super) fn new(role: Role, purpose: Purpose, opening: &[u8]) -> Self {
        let (socket, mut sending) = (Socket::default(), Vec::new());
        let side = match role {
            Role::Server => {
                socket.deliver(opening);
                let handshake = h2::server::Builder::new()
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .initial_window_size(WINDOW)
                    .max_concurrent_streams(match purpose {
                        Purpose::Tunnel => MAX_STREAMS,
                        Purpose::Requests => u32::MAX,
                    })
                    .handshake(socket.clone());
                Side::Server(Box::new(finish(handshake)))
            }
            Role::Client => {
                let handshake = h2::client::Builder::new()
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .initial_window_size(WINDOW)
                    .enable_push(false)
                    .handshake(socket.clone());
                let (mut requests, mut connection) = finish(handshake);
                let unanswered = REQUESTS.map(|_| {
                    let request = match purpose {
                        Purpose::Tunnel => Request::connect("a:1"),
                        Purpose::Requests => Request::post("http://a/"),
                    };
                    let request = request.body(()).unwrap();
                    let (response, stream) = requests.send_request(request, false).unwrap();
                    sending.push(stream);
                    assert!(settle(|cx| Pin::new(&mut connection).poll(cx)).is_pending());
                    response
                });
                socket.deliver(opening);
                Side::Client {
                    connection: Box::new(connection),
                    unanswered: unanswered.into(),
                    _requests: requests,
                }
            }
        };
        let mut this = Self {
            purpose,
            sent: Vec::new(),
            socket,
            side,
            sending,
            receiving: Vec::new(),
        };
        assert!(settle(|cx| this.poll(cx, &mut Effect::default())).is_pending());
        this.sent = this.socket.take_written();
        this
    }

    pub(super) fn receive(&mut self, unit: &[u8]) -> Effect {
        let mut effect = Effect::default();
        self.socket.deliver(unit);
        effect.closes_connection = settle(|cx| self.poll(cx, &mut effect)).is_ready();
        let written = self.socket.take_written();
        note_refusals(&written, &mut effect);
        self.sent.extend(written);
        effect
    }

    /// Ready once the connection has ended.
    fn poll(&mut self, cx: &mut Context<'_>, effect: &mut Effect) -> Poll<()> {
        match &mut self.side {
            Side::Server(connection) => {
                while let Poll::Ready(accepted) = connection.poll_accept(cx) {
                    let Some(Ok((request, mut responder))) = accepted else {
                        return Poll::Ready(());
                    };
                    let (head, body) = request.into_parts();
                    match (self.purpose, &head.method, head.uri.authority()) {
                        (Purpose::Requests, ..) => {
                            effect.message = Some(Request::from_parts(head, ()).into());
                        }
                        (_, &Method::CONNECT, Some(authority)) => {
                            effect.head = Some((authority.to_string(), head.headers));
                        }
                        _ => {
                            effect.refuses_stream = true;
                            continue;
                        }
                    }
                    let response = Response::builder().status(StatusCode::OK).body(());
                    self.sending
                        .extend(responder.send_response(response.unwrap(), false));
                    self.receiving.push(body);
                }
            }
            Side::Client {
                connection,
                unanswered,
                ..
            } => {
                if Pin::new(connection).poll(cx).is_ready() {
                    return Poll::Ready(());
                }
                unanswered.retain_mut(|response| {
                    let Poll::Ready(response) = Pin::new(response).poll(cx) else {
                        return true;
                    };
                    if let Ok((head, body)) = response.map(Response::into_parts) {
                        match self.purpose {
                            Purpose::Tunnel => {
                                effect.head = Some((head.status.as_str().into(), head.headers));
                            }
                            Purpose::Requests => {
                                effect.message = Some(message(head.status.as_u16(), head.headers));
                            }
                        }
                        self.receiving.push(body);
                    }
                    false
                });
            }
        }
        self.receiving.retain_mut(|body| {
            while let Poll::Ready(data) = body.poll_data(cx) {
                match data {
                    Some(Ok(data)) => effect.data.extend(data),
                    end => {
                        effect.ends_stream |= end.is_none();
                        if self.purpose == Purpose::Requests
                            && let Poll::Ready(Ok(Some(trailers))) = body.poll_trailers(cx)
                            && !trailers.is_empty()
                        {
                            effect.message = Some(message(0, trailers));
                        }
                        return false;
                    }
                }
            }
            true
        });
        Poll::Pending
    }
}

fn message(status: u16, fields: HeaderMap) -> Head {
    let mut head = Head::default();
    head.status = status;
    for (name, value) in &fields {
        // h2 lets a name have `"`, which no relay may pass on.
        let _ = head.append(name.as_ref(), value.as_bytes());
    }
    head
}

fn finish<T>(handshake: impl Future<Output = Result<T, h2::Error>>) -> T {
    let mut handshake = pin!(handshake);
    match settle(|cx| handshake.as_mut().poll(cx)) {
        Poll::Ready(connection) => connection.unwrap(),
        Poll::Pending => panic!("h2 wants more than a preface"),
    }
}
