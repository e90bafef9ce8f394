//! h2, with our limits, under an owner that does as ours does.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use culvert_proto::Role;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{Method, Request, Response, StatusCode};

use super::script::{Effect, MAX_STREAMS, REQUESTS, WINDOW, note_refusals};
use crate::wire::{Socket, settle};

const CONNECTION_WINDOW: u32 = 16 << 20;

pub(super) struct Reference {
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
    pub(super) fn new(role: Role, opening: &[u8]) -> Self {
        let (socket, mut sending) = (Socket::default(), Vec::new());
        let side = match role {
            Role::Server => {
                socket.deliver(opening);
                let handshake = h2::server::Builder::new()
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .initial_window_size(WINDOW)
                    .max_concurrent_streams(MAX_STREAMS)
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
                    let request = Request::connect("a:1").body(()).unwrap();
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
            socket,
            side,
            sending,
            receiving: Vec::new(),
        };
        assert!(settle(|cx| this.poll(cx, &mut Effect::default())).is_pending());
        this.socket.take_written();
        this
    }

    pub(super) fn receive(&mut self, unit: &[u8]) -> Effect {
        let mut effect = Effect::default();
        self.socket.deliver(unit);
        effect.closes_connection = settle(|cx| self.poll(cx, &mut effect)).is_ready();
        note_refusals(&self.socket.take_written(), &mut effect);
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
                    let authority = head.uri.authority();
                    let Some(authority) = authority.filter(|_| head.method == Method::CONNECT)
                    else {
                        effect.refuses_stream = true;
                        continue;
                    };
                    effect.head = Some((authority.to_string(), head.headers));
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
                        effect.head = Some((head.status.as_str().into(), head.headers));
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
                        return false;
                    }
                }
            }
            true
        });
        Poll::Pending
    }
}

fn finish<T>(handshake: impl Future<Output = Result<T, h2::Error>>) -> T {
    let mut handshake = pin!(handshake);
    match settle(|cx| handshake.as_mut().poll(cx)) {
        Poll::Ready(connection) => connection.unwrap(),
        Poll::Pending => panic!("h2 wants more than a preface"),
    }
}
