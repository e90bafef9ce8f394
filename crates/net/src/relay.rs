//! Copies bytes both ways, between two streams that are not in a tunnel.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::ReadBuf;
use tokio::net::TcpStream;
use tokio::time::Sleep;

use crate::{BufferAccount, BufferedIo, Io, RelayError, RelayLimits, SPLICE_THRESHOLD, Side};

/// Read onto the stack. Only what the other side cannot take at once is copied to the heap.
const BATCH_BYTES: usize = 64 * 1024;

/// Batches in one direction before other work gets a turn.
const BATCHES_PER_TURN: usize = 8;

/// Copies bytes both ways without looking at them, passing on half-closes and resets.
pub fn relay<C: Io>(client: C, server: TcpStream, limits: Arc<RelayLimits>) -> Relay<C> {
    let account = BufferAccount::new(limits);
    Relay {
        client: BufferedIo::new(client, &account),
        server: BufferedIo::new(server, &account),
        account,
        timer: None,
    }
}

/// Resolves when both directions have ended. Dropping it before then resets both sides.
#[must_use]
pub struct Relay<C: Io> {
    /// The client's side.
    pub client: BufferedIo<C>,
    /// The server's side.
    pub server: BufferedIo<TcpStream>,
    account: Rc<BufferAccount>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<C: Io> Future for Relay<C> {
    type Output = Result<(), RelayError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Poll::Ready(outcome) = poll_relay(cx, &this.client, &this.server) {
            return Poll::Ready(Ok(outcome?));
        }
        let shed = this.account.poll_enforce(cx, &mut this.timer);
        shed.map(|shed| Err(shed.into()))
    }
}

/// Relays what it can. Ready when both directions have ended.
pub fn poll_relay(
    cx: &mut Context<'_>,
    client: &BufferedIo<impl Io>,
    server: &BufferedIo<impl Io>,
) -> Poll<io::Result<()>> {
    let (client, server) = (&mut *client.side(), &mut *server.side());
    let upstream = poll_copy(cx, client, server)?;
    let downstream = poll_copy(cx, server, client)?;
    // A side that has said all it had to say, and takes no more.
    let lost = (client.write_failure.filter(|_| upstream.is_ready()))
        .or(server.write_failure.filter(|_| downstream.is_ready()));
    if let Some(kind) = lost {
        return Poll::Ready(Err(kind.into()));
    }
    if upstream.is_ready() && downstream.is_ready() {
        client.close_on_drop();
        server.close_on_drop();
        return Poll::Ready(Ok(()));
    }
    if (client.ended || server.blocked)
        && let Poll::Ready(error) = client.poll_reset(cx)
    {
        return Poll::Ready(Err(error));
    }
    if server.ended || client.blocked {
        return server.poll_reset(cx).map(Err);
    }
    Poll::Pending
}

fn poll_copy(
    cx: &mut Context<'_>,
    from: &mut Side<impl Io>,
    to: &mut Side<impl Io>,
) -> Poll<io::Result<()>> {
    for _ in 0..BATCHES_PER_TURN {
        if !from.held.is_empty() {
            let written = ready!(to.poll_write(cx, &from.held));
            from.consume(written);
            continue;
        }
        if from.ended {
            return to.poll_finish(cx).map(Ok);
        }
        if from.is_bulk
            && let Some(read) = from.splice_to(to)?
        {
            from.is_bulk = read >= SPLICE_THRESHOLD;
            continue;
        }
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut buf = ReadBuf::uninit(&mut space[..from.read_limit().min(BATCH_BYTES)]);
        ready!(from.poll_read_fresh(cx, &mut buf))?;
        let bytes = buf.filled();
        if bytes.is_empty() {
            continue;
        }
        from.is_bulk = bytes.len() >= SPLICE_THRESHOLD;
        let written = match to.poll_write(cx, bytes) {
            Poll::Ready(written) => written,
            Poll::Pending => 0,
        };
        from.hold(&bytes[written..]);
    }
    cx.waker().wake_by_ref();
    Poll::Pending
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::{net, thread};

    use socket2::SockRef;

    use super::*;

    /// A client, a server, and the relay between them.
    async fn relayed() -> ([net::TcpStream; 2], Relay<TcpStream>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let ends = [(); 2].map(|()| net::TcpStream::connect(address).unwrap());
        let accept = async || listener.accept().await.unwrap().0;
        (ends, relay(accept().await, accept().await, Arc::default()))
    }

    #[tokio::test]
    async fn bulk_arrives_in_order_through_a_reader_that_falls_behind() {
        let ([mut client, mut server], relay) = relayed().await;
        let sent = Vec::from_iter((0..4u32 << 20).flat_map(u32::to_le_bytes));
        let copy = sent.clone();
        thread::spawn(move || client.write_all(&copy).unwrap());
        let reader = thread::spawn(move || {
            let mut received = Vec::new();
            while (&mut server)
                .take(1 << 20)
                .read_to_end(&mut received)
                .unwrap()
                > 0
            {
                thread::sleep(std::time::Duration::from_millis(5));
            }
            received
        });
        relay.await.unwrap();
        assert!(reader.join().unwrap() == sent);
    }

    #[tokio::test]
    async fn a_reset_in_the_middle_of_a_splice_is_no_clean_end() {
        for round in 0..300 {
            let ([mut client, server], relay) = relayed().await;
            thread::spawn(move || while client.write_all(&[0; 1 << 18]).is_ok() {});
            thread::spawn(move || {
                let some = &mut (&server).take((1 << 20) + 4099 * round);
                io::copy(some, &mut io::sink()).unwrap();
                SockRef::from(&server).set_linger(Some(Default::default()))
            });
            let mut relay = std::pin::pin!(relay);
            relay.as_mut().await.unwrap_err();
            assert!(!relay.server.side().ended, "in round {round}");
        }
    }

    #[tokio::test]
    async fn a_relay_that_never_ran_resets_both_sides() {
        let (ends, relay) = relayed().await;
        drop(relay);
        for mut end in ends {
            let read = end.read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(read, Err(io::ErrorKind::ConnectionReset));
        }
    }
}
