//! What a tunnel sends, and when, on a link of a given rate.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use culvert_net::Io;
use culvert_proto::buffer::BATCH;
use culvert_sys::TcpInfo;

use super::*;

const MS: Duration = Duration::from_millis(1);
const MBIT: usize = 125;

/// The sending half of a TCP socket, as Linux keeps it.
#[derive(Default)]
struct SendQueue {
    unsent: VecDeque<u8>,
    low_water: Option<usize>,
    /// The runtime knows that there is no room, and will be told when there is.
    is_waiting: bool,
    /// System calls other than reads and writes.
    calls: usize,
}

/// A socket whose bytes leave only when the test says so.
#[derive(Clone)]
struct Socket {
    queue: Rc<RefCell<SendQueue>>,
    wire: Rc<RefCell<Box<dyn Io>>>,
}

impl Io for Socket {
    fn reset_on_drop(&mut self) {}

    fn close_on_drop(&mut self) {}

    fn tcp_info(&self) -> Option<TcpInfo> {
        let mut queue = self.queue.borrow_mut();
        queue.calls += 1;
        Some(TcpInfo {
            unsent: queue.unsent.len(),
            ..TcpInfo::default()
        })
    }

    fn set_send_low_water(&mut self, bytes: usize) {
        let mut queue = self.queue.borrow_mut();
        (queue.low_water, queue.calls) = (Some(bytes), queue.calls + 1);
    }

    fn poll_send_room(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut queue = self.queue.borrow_mut();
        let is_full = (queue.low_water).is_some_and(|mark| 2 * queue.unsent.len() >= mark);
        let was_waiting = std::mem::replace(&mut queue.is_waiting, is_full);
        queue.calls += usize::from(!(is_full && was_waiting));
        match is_full {
            true => Poll::Pending,
            false => Poll::Ready(Ok(())),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut **self.wire.borrow_mut()).poll_read(cx, buf)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.queue.borrow_mut().unsent.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

/// Endless downloads, and a quiet stream that was opened before them.
struct Downloads {
    pair: Pair,
    socket: Socket,
    /// Bytes a millisecond, from the server to the client.
    rate: usize,
    /// The server's thread runs in only one of so many milliseconds.
    turn_every: usize,
    elapsed: usize,
    quiet: Apps,
    /// With the bytes that each has received.
    busy: Vec<(Apps, usize)>,
}

impl Downloads {
    fn start(rate: usize, count: usize) -> Self {
        let mut pair = Pair::new(Settings::default);
        let quiet = pair.open();
        let busy = Vec::from_iter((0..count).map(|_| (pair.open(), 0)));

        let own = &mut pair.server.transport.as_mut().unwrap().socket;
        let wire = std::mem::replace(own, Box::new(Pipe::pair().0));
        let socket = Socket {
            queue: Rc::default(),
            wire: Rc::new(RefCell::new(wire)),
        };
        *own = Box::new(socket.clone());
        Self {
            pair,
            socket,
            rate,
            turn_every: 1,
            elapsed: 0,
            quiet,
            busy,
        }
    }

    /// Lets a millisecond pass.
    fn step(&mut self) {
        const PIECE: usize = 32 * 1024;
        static PAYLOAD: [u8; PIECE] = [0; PIECE];

        (self.pair.now, self.elapsed) = (self.pair.now + MS, self.elapsed + 1);
        let has_core = self.elapsed.is_multiple_of(self.turn_every);
        let mut space = [0; PIECE];
        for start in (0..self.rate).step_by(PIECE) {
            for (apps, _) in &mut self.busy {
                while write(&mut apps.server, &PAYLOAD) > 0 {}
            }
            while has_core && self.pair.turn(Role::Server) == Turn::Busy {}

            let unsent = &mut self.socket.queue.borrow_mut().unsent;
            let len = (self.rate - start).min(PIECE).min(unsent.len());
            io::Read::read_exact(unsent, &mut space[..len]).unwrap();
            let wire = &mut **self.socket.wire.borrow_mut();
            let written = Pin::new(wire).poll_write(&mut cx(), &space[..len]);
            assert!(matches!(written, Poll::Ready(Ok(all)) if all == len));
            self.pair.turn(Role::Client);

            for (apps, received) in &mut self.busy {
                let mut buf = ReadBuf::new(&mut space);
                while (Pin::new(&mut apps.client).poll_read(&mut cx(), &mut buf)).is_ready() {
                    *received += buf.filled().len();
                    buf.clear();
                }
            }
        }
    }

    fn run(&mut self, millis: usize) {
        (0..millis).for_each(|_| self.step());
    }

    /// The milliseconds until `is_done`.
    fn time(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> usize {
        let took = (1..60_000).find(|_| {
            self.step();
            is_done(self)
        });
        took.unwrap()
    }

    fn time_small_message(&mut self) -> usize {
        write(&mut self.quiet.server, &[1; 64]);
        let mut got = Vec::new();
        self.time(|this| !read(&mut this.quiet.client, 64, &mut got) && got.len() == 64)
    }

    /// What a small message may wait: two targets and a step, or the least that the socket holds.
    fn allowance(&self) -> usize {
        (9000 / self.rate).max(7)
    }

    fn are_congested(&self) -> [bool; 2] {
        [&self.pair.client, &self.pair.server].map(|it| it.load(self.pair.now).is_congested)
    }
}

#[test]
fn a_small_message_overtakes_downloads_that_share_a_full_link_evenly() {
    for (mbits, count, millis) in [(1, 1, 2000), (1, 32, 6000), (10, 90, 2500), (100, 16, 200)] {
        let mut link = Downloads::start(mbits * MBIT, count);
        link.run(millis);
        link.busy.iter_mut().for_each(|(_, received)| *received = 0);

        let mut took = 0;
        while took < millis {
            let wait = link.time_small_message();
            assert!(wait <= link.allowance(), "{wait} ms at {mbits} Mbit/s");
            link.run(3 * wait);
            took += 4 * wait;
        }
        let share = took * link.rate / count;
        for (_, received) in &link.busy {
            let is_even = (share * 4 / 5..share * 6 / 5).contains(received);
            assert!(is_even, "{received} of {share} at {mbits} Mbit/s");
        }
        let all: usize = link.busy.iter().map(|(_, received)| received).sum();
        assert!(all >= took * link.rate * 95 / 100);
    }
}

#[test]
fn a_small_message_does_not_wait_for_the_first_turn_of_new_downloads() {
    let mut link = Downloads::start(MBIT, 90);
    link.run(400);
    assert!(link.time_small_message() <= link.allowance());
}

#[test]
fn a_thread_that_comes_late_keeps_the_link_full_and_the_queue_shortens_afterwards() {
    let mut link = Downloads::start(20 * MBIT, 1);
    link.run(200);
    link.turn_every = 20;
    link.run(300);
    let before = link.busy[0].1;
    link.run(1000);
    assert!(link.busy[0].1 - before >= 1000 * link.rate * 95 / 100);

    link.turn_every = 1;
    link.run(4000);
    assert!(link.time_small_message() <= link.allowance());
}

#[test]
fn the_answer_to_a_connect_overtakes_downloads() {
    let mut link = Downloads::start(MBIT, 16);
    link.run(1000);
    let id = link.pair.request().unwrap();
    link.time(|this| this.pair.server.requests.pop().is_some());
    link.pair.server.respond(id, &StatusCode::OK.into());
    let wait = link.time(|this| this.pair.client.streams[&id].state.response.is_some());
    assert!(wait <= link.allowance());
}

#[test]
fn batches_follow_the_link_down_and_up_again() {
    let mut link = Downloads::start(100 * MBIT, 4);
    link.run(100);
    link.rate = MBIT;
    link.run(1500);
    assert!(link.time_small_message() <= link.allowance());

    link.rate = 1000 * MBIT;
    link.run(30);
    let transport = link.pair.server.transport.as_mut().unwrap();
    assert!(transport.state.send_rate.batch(link.pair.now) >= link.rate);
}

#[test]
fn a_reset_is_noticed_while_its_stream_waits_for_the_link_or_for_credit() {
    for is_credit in [false, true] {
        let mut link = Downloads::start(MBIT, 2);
        link.run(500);
        // The client gets no more turns, so it returns no credit.
        for _ in 0..100 * usize::from(is_credit) + 1 {
            link.socket.queue.borrow_mut().unsent.clear();
            for (apps, _) in &mut link.busy {
                write(&mut apps.server, &[0; 1 << 16]);
            }
            while link.pair.turn(Role::Server) == Turn::Busy {}
        }
        assert_eq!(link.pair.server.state.h2.has_credit(), !is_credit);

        let (Apps { id, mut server, .. }, _) = link.busy.remove(0);
        server.reset_on_drop();
        drop(server);
        link.pair.wait(3, &[Role::Server]);
        let of_reset = outcome(&mut link.pair.server, id);
        assert!(matches!(of_reset, Poll::Ready(Err(StreamError::Io(_)))));
        assert!(outcome(&mut link.pair.server, link.busy[0].0.id).is_pending());
    }
}

#[test]
fn both_ends_see_congestion_while_it_lasts() {
    let mut link = Downloads::start(10 * MBIT, 1);
    link.run(100);
    assert_eq!(link.are_congested(), [false; 2]);
    link.run(400);
    assert_eq!(link.are_congested(), [true; 2]);

    let _stopped = std::mem::take(&mut link.busy);
    link.run(500);
    assert_eq!(link.are_congested(), [false; 2]);
}

#[test]
fn a_fast_link_gets_whole_batches_and_is_seldom_asked_about() {
    let mut link = Downloads::start(4000 * MBIT, 8);
    link.run(20);
    let before = link.socket.queue.borrow().calls;
    link.run(40);
    assert!(link.socket.queue.borrow().calls - before <= 10);
    let rate = &mut link.pair.server.transport.as_mut().unwrap().state.send_rate;
    assert!(rate.is_fast() && rate.batch(link.pair.now) == BATCH);
}
