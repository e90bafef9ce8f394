//! Counts what one connection buffers against the memory ceiling, and cuts it if that needs it.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use crate::{Limit, RelayLimits, Shed};

/// How often a connection that holds buffers is checked for progress.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What the buffers of one connection hold, as the sum of its [`Charge`]s.
pub struct BufferAccount {
    /// The limits that it is held to.
    pub limits: Arc<RelayLimits>,
    /// Whether every write shows progress. In HTTP/2 it does not, as the answer to a ping is one.
    pub is_any_write_progress: Cell<bool>,
    charged: Cell<usize>,
    /// The part of `charged` that the memory budget knows of.
    reported: Cell<usize>,
    has_moved: Cell<bool>,
    /// Checks so far. It wraps.
    checks: Cell<u32>,
    /// Checks since it last moved.
    idle_checks: Cell<u32>,
}

impl BufferAccount {
    /// Less than this is not counted, which keeps ordinary requests off the shared counters.
    pub const UNIT: usize = 16 * 1024;

    /// Opens an empty account.
    pub fn new(limits: Arc<RelayLimits>) -> Rc<Self> {
        Rc::new(Self {
            limits,
            is_any_write_progress: true.into(),
            charged: Cell::new(0),
            reported: Cell::new(0),
            has_moved: Cell::new(false),
            checks: Cell::new(0),
            idle_checks: Cell::new(0),
        })
    }

    /// Counts a buffer of `bytes` until the result is dropped.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            account: self.clone(),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }

    /// Notes that the connection has not stalled.
    pub fn note_progress(&self) {
        self.has_moved.set(true);
    }

    /// A number that changes at each check for progress.
    pub(crate) fn checks(&self) -> u32 {
        self.checks.get()
    }

    /// Counts a limit that the connection has met.
    pub fn hit(&self, limit: Limit) {
        self.limits.hits.record(limit);
    }

    /// Returns only when the connection must be cut. It must be polled in the connection's task,
    /// and after the rest of it.
    pub async fn enforce(&self) -> Shed {
        let mut timer = None;
        poll_fn(|cx| self.poll_enforce(cx, &mut timer)).await
    }

    pub(crate) fn poll_enforce(
        &self,
        cx: &mut Context<'_>,
        timer: &mut Option<Pin<Box<Sleep>>>,
    ) -> Poll<Shed> {
        std::task::ready!(self.poll_excess(cx, timer));
        self.hit(Limit::BufferedBytes);
        Poll::Ready(Shed)
    }

    fn poll_excess(&self, cx: &mut Context<'_>, timer: &mut Option<Pin<Box<Sleep>>>) -> Poll<()> {
        let memory = &self.limits.memory;
        let held = self.charged.get() / Self::UNIT * Self::UNIT;
        match self.reported.replace(held) {
            before if before < held => {
                memory.hold(held - before);
                if memory.is_exceeded() {
                    return Poll::Ready(());
                }
            }
            before if before > held => memory.release(before - held),
            _ => {}
        }
        if held == 0 {
            *timer = None;
            self.idle_checks.set(0);
            return Poll::Pending;
        }
        loop {
            let period = timer.get_or_insert_with(|| Box::pin(sleep(CHECK_INTERVAL)));
            std::task::ready!(period.as_mut().poll(cx));
            *timer = None;
            self.checks.update(|checks| checks.wrapping_add(1));
            if self.has_moved.take() {
                self.idle_checks.set(0);
                continue;
            }
            self.idle_checks.update(|idle| idle.saturating_add(1));
            let idle = CHECK_INTERVAL * self.idle_checks.get();
            if self.limits.patience().is_some_and(|limit| idle >= limit) {
                return Poll::Ready(());
            }
        }
    }
}

impl Drop for BufferAccount {
    fn drop(&mut self) {
        if self.reported.get() > 0 {
            self.limits.memory.release(self.reported.get());
        }
    }
}

/// One buffer's entry in a [`BufferAccount`].
pub struct Charge {
    /// The account that it counts against.
    pub account: Rc<BufferAccount>,
    bytes: usize,
}

impl Charge {
    /// Changes the size of the buffer.
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        self.account.charged.update(|sum| sum - before + bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockRef;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};
    use tokio::time::timeout;

    use super::*;
    use crate::{BufferedIo, MemoryBudget, Pipe, poll_relay};

    #[tokio::test]
    async fn a_reader_that_moves_too_little_for_a_write_is_not_shed_until_it_stops() {
        const CEILING: usize = 100 << 20;
        let limits = Arc::new(RelayLimits {
            stall_timeout: Duration::from_secs(2),
            memory: MemoryBudget::new(CEILING),
            ..RelayLimits::default()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        SockRef::from(&listener).set_recv_buffer_size(4096).unwrap();
        let server = TcpStream::connect(listener.local_addr().unwrap());
        let server = server.await.unwrap();
        let (mut reader, _) = listener.accept().await.unwrap();
        let (mut writer, client) = Pipe::pair();

        // Batches are small under pressure, and would not count by themselves.
        let account = BufferAccount::new(limits.clone());
        let _counted = account.charge(BufferAccount::UNIT);
        let sides = (
            BufferedIo::new(client, &account),
            BufferedIo::new(server, &account),
        );
        let mut relay = std::pin::pin!(async {
            tokio::select! {
                biased;
                outcome = poll_fn(|cx| poll_relay(cx, &sides.0, &sides.1)) => panic!("{outcome:?}"),
                Shed = account.enforce() => {}
            }
        });
        let write = async { while writer.write_all(&[0; 1 << 16]).await.is_ok() {} };
        let read_slowly = async {
            limits.memory.hold(CEILING * 85 / 100);
            for _ in 0..50 {
                reader.read_exact(&mut [0; 1024]).await.unwrap();
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            () = &mut relay => panic!("a reader that moves was shed"),
            () = write => panic!("the writer was cut"),
            () = read_slowly => assert!(sides.1.side().blocked),
        }
        timeout(Duration::from_secs(30), relay).await.unwrap();
        assert_eq!(limits.hits.count(Limit::BufferedBytes), 1);
    }
}
