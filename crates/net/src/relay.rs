//! Copies bytes both ways, for plain TCP and for HTTP connections that were upgraded.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::ReadBuf;
use tokio::net::TcpStream;

use crate::{BufferAccount, BufferedIo, Io, RelayError, RelayLimits, Side};

/// Read onto the stack. Only what the other side cannot take at once is copied to the heap.
const BATCH_BYTES: usize = 64 * 1024;

/// Batches in one direction before other work gets a turn.
const BATCHES_PER_TURN: usize = 8;

/// Copies bytes both ways without looking at them, passing on half-closes and resets.
pub fn relay<D: Io>(
    client: D,
    server: TcpStream,
    limits: Arc<RelayLimits>,
) -> impl Future<Output = Result<(), RelayError>> {
    let account = BufferAccount::new(limits, 0);
    // Made at once, so that a future which is dropped before its first poll resets too.
    let (client, server) = (
        BufferedIo::new(client, &account),
        BufferedIo::new(server, &account),
    );
    async move {
        tokio::select! {
            biased;
            outcome = relay_buffered(&client, &server, ()) => Ok(outcome?),
            shed = account.enforce() => Err(shed.into()),
        }
    }
}

/// Sees the bytes of a relay before they are passed on, and may end it.
pub trait RelayFilter {
    /// Why the relay ended.
    type Error: From<io::Error>;

    /// Checks the next bytes from the client. After an error they are not passed on.
    fn on_client_data(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;

    /// Notes the next bytes from the server.
    fn on_server_data(&mut self, bytes: &[u8]);
}

/// Lets everything pass.
impl RelayFilter for () {
    type Error = io::Error;

    fn on_client_data(&mut self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn on_server_data(&mut self, _: &[u8]) {}
}

impl<F: RelayFilter> RelayFilter for Option<F> {
    type Error = F::Error;

    fn on_client_data(&mut self, bytes: &[u8]) -> Result<(), F::Error> {
        self.as_mut().map_or(Ok(()), |it| it.on_client_data(bytes))
    }

    fn on_server_data(&mut self, bytes: &[u8]) {
        self.iter_mut().for_each(|it| it.on_server_data(bytes));
    }
}

/// Relays until both directions have ended, starting with what each side holds.
pub async fn relay_buffered<D: Io, F: RelayFilter>(
    client: &BufferedIo<D>,
    server: &BufferedIo<TcpStream>,
    mut filter: F,
) -> Result<(), F::Error> {
    filter.on_client_data(&client.side().held)?;
    if !server.side().held.is_empty() {
        filter.on_server_data(&server.side().held);
    }
    poll_fn(|cx| {
        let (client, server) = (&mut *client.side(), &mut *server.side());
        let upstream = poll_copy(cx, client, server, |bytes| filter.on_client_data(bytes))?;
        let downstream = poll_copy(cx, server, client, |bytes| {
            filter.on_server_data(bytes);
            Ok::<_, F::Error>(())
        })?;
        // A side that has said all it had to say, and takes no more.
        let lost = (client.write_failure.filter(|_| upstream.is_ready()))
            .or(server.write_failure.filter(|_| downstream.is_ready()));
        if let Some(kind) = lost {
            return Poll::Ready(Err(io::Error::from(kind).into()));
        }
        if upstream.is_ready() && downstream.is_ready() {
            client.close_on_drop();
            server.close_on_drop();
            return Poll::Ready(Ok(()));
        }
        if (client.ended || server.blocked)
            && let Poll::Ready(error) = client.poll_reset(cx)
        {
            return Poll::Ready(Err(error.into()));
        }
        if server.ended || client.blocked {
            return server.poll_reset(cx).map(|error| Err(error.into()));
        }
        Poll::Pending
    })
    .await
}

fn poll_copy<E: From<io::Error>>(
    cx: &mut Context<'_>,
    from: &mut Side<impl Io>,
    to: &mut Side<impl Io>,
    mut check: impl FnMut(&[u8]) -> Result<(), E>,
) -> Poll<Result<(), E>> {
    for _ in 0..BATCHES_PER_TURN {
        if !from.held.is_empty() {
            let written = ready!(to.poll_write(cx, &from.held));
            from.consume(written);
            continue;
        }
        if from.ended {
            return to.poll_finish(cx).map(Ok);
        }
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut buf = ReadBuf::uninit(&mut space[..from.read_limit().min(BATCH_BYTES)]);
        ready!(from.poll_read_fresh(cx, &mut buf))?;
        let bytes = buf.filled();
        if bytes.is_empty() {
            continue;
        }
        check(bytes)?;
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
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn a_relay_that_never_ran_resets_both_sides() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let ends = [(); 2].map(|()| std::net::TcpStream::connect(address).unwrap());
        let accept = async || listener.accept().await.unwrap().0;
        drop(relay(accept().await, accept().await, Arc::default()));
        for mut end in ends {
            let read = end.read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(read, Err(io::ErrorKind::ConnectionReset));
        }
    }
}
