//! Receiving datagrams of any size, with no buffer for a socket that is only waiting.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;

use tokio::io::Interest;
use tokio::net::UdpSocket;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; u16::MAX.into()]);
}

/// Nothing is lost if the future is dropped.
pub(crate) async fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    loop {
        // A closed port at the other end shows as an error, with nothing to read.
        let ready = socket.ready(Interest::READABLE | Interest::ERROR).await?;
        let outcome = match ready.is_error() {
            true => socket.try_io(Interest::ERROR, || {
                Err(socket
                    .take_error()?
                    .unwrap_or(io::ErrorKind::WouldBlock.into()))
            }),
            false => read(|buffer| socket.try_recv_from(buffer)),
        };
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

/// Lends the thread's buffer to `recv_from`.
pub(crate) fn read(
    recv_from: impl FnOnce(&mut [u8]) -> io::Result<(usize, SocketAddr)>,
) -> io::Result<(Vec<u8>, SocketAddr)> {
    BUFFER.with_borrow_mut(|buffer| {
        let (length, sender) = recv_from(buffer)?;
        Ok((buffer[..length].to_vec(), sender))
    })
}
