//! TCP and UDP echo: send a message, and check that it comes back byte for byte.

use std::future::poll_fn;
use std::io::Write;
use std::rc::Rc;
use std::task::{Poll, ready};

use bytes::Bytes;
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::dial::Stream;
use super::transport::with_buffer;
use super::{Cause, Dialer, Failure, Outcome, Reply};

/// The user's payload, or else Fortio's 24 bytes with the worker's and the call's numbers.
pub(super) struct Message {
    payload: Bytes,
    worker: usize,
    calls: u64,
    numbered: Vec<u8>,
}

impl Message {
    pub(super) fn new(payload: &Bytes, worker: usize) -> Self {
        Self {
            payload: payload.clone(),
            worker,
            calls: 0,
            numbered: Vec::new(),
        }
    }

    pub(super) fn next(&mut self) -> &[u8] {
        if !self.payload.is_empty() {
            return &self.payload;
        }
        self.calls += 1;
        self.numbered.clear();
        let _ = write!(
            self.numbered,
            "Fortio\n{:04}\n{:012}",
            self.worker, self.calls
        );
        &self.numbered
    }
}

fn mismatch() -> Failure {
    Failure::new(Cause::Mismatch, "the reply is not an echo of the message")
}

pub(crate) struct Tcp {
    dialer: Rc<Dialer>,
    message: Message,
    stream: Option<Stream>,
}

impl Tcp {
    pub(super) fn new(dialer: Rc<Dialer>, payload: &Bytes, worker: usize) -> Self {
        Self {
            dialer,
            message: Message::new(payload, worker),
            stream: None,
        }
    }

    pub(super) async fn call(&mut self) -> Result<Reply, Failure> {
        let mut stream = self.dialer.reuse(self.stream.take()).await?;
        let message = self.message.next();
        let (mut sent, mut received) = (0, 0);
        // Reading goes on while writing, or a message larger than the sockets' buffers would stall.
        poll_fn(|cx| {
            let usage = &mut *self.dialer.usage.borrow_mut();
            let before = sent;
            let sending = stream.poll_send(cx, message, &mut sent);
            usage.sent += (sent - before) as u64;
            let _ = sending?;
            while received < message.len() {
                ready!(with_buffer(|buffer| {
                    let bytes = ready!(stream.poll_read(cx, buffer))?;
                    usage.received += bytes.len() as u64;
                    let verdict = match bytes {
                        [] => Err(Failure::ended(received > 0)),
                        _ if message[received..sent].starts_with(bytes) => Ok(()),
                        _ => Err(mismatch()),
                    };
                    received += bytes.len();
                    Poll::Ready(verdict)
                }))?;
            }
            Poll::Ready(Ok::<_, Failure>(()))
        })
        .await?;
        self.stream = Some(stream);
        Ok(Outcome::Carried.into())
    }
}

pub(crate) struct Udp {
    dialer: Rc<Dialer>,
    message: Message,
    socket: Option<UdpSocket>,
}

impl Udp {
    pub(super) fn new(dialer: Rc<Dialer>, payload: &Bytes, worker: usize) -> Self {
        Self {
            dialer,
            message: Message::new(payload, worker),
            socket: None,
        }
    }

    pub(super) async fn call(&mut self) -> Result<Reply, Failure> {
        // A failed call gives up its socket, so that a late reply is not taken for the next one.
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => Box::pin(self.dialer.connect_udp()).await?,
        };
        let message = self.message.next();
        let sent = socket.send(message).await?;
        self.dialer.usage.borrow_mut().sent += sent as u64;
        let receive = || {
            with_buffer(|buffer| {
                let (length, _) =
                    rustix::net::recv(&socket, &mut *buffer, rustix::net::RecvFlags::empty())?;
                Ok((length, message.starts_with(&buffer[..length])))
            })
        };
        // A closed port shows as an error on the socket, without making it readable.
        let interest = Interest::READABLE | Interest::ERROR;
        let (length, is_prefix) = socket.async_io(interest, receive).await?;
        self.dialer.usage.borrow_mut().received += length as u64;
        if !is_prefix {
            return Err(mismatch());
        }
        if length < message.len() {
            return Err(Failure::ended(true));
        }
        self.socket = Some(socket);
        Ok(Outcome::Carried.into())
    }
}
