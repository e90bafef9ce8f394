//! Windows that shrink while data is on its way.

use super::*;

const FIRST: usize = FIRST_STREAM_WINDOW as usize;

fn initial_window(size: u32) -> Vec<u8> {
    settings(&[(setting::INITIAL_WINDOW_SIZE, size)])
}

impl Dialogue {
    fn consume(&mut self, len: usize) {
        self.connection.consume(1, len, self.now, |_| true);
    }
}

#[test]
fn what_was_sent_under_the_old_window_is_accepted_and_no_more() {
    let mut server = Dialogue::open(Role::Server);
    server.connection.set_initial_window(16_384, server.now);
    assert_eq!(server.sent(), parse(&initial_window(16_384)));
    assert_eq!(
        server.feed(&data(1, FIRST)).unwrap(),
        [Seen::Data(1, vec![7; FIRST], false)]
    );
    assert_eq!(
        server.feed(&data(1, 1)).unwrap(),
        [was_reset(1, ErrorCode::FLOW_CONTROL_ERROR)]
    );
}

#[test]
fn credit_that_was_held_back_is_returned_as_the_window_shrinks() {
    let mut server = Dialogue::open(Role::Server);
    server.feed(&data(1, 60_000)).unwrap();
    server.consume(60_000);
    assert_eq!(server.sent(), []);

    server.connection.set_initial_window(16_384, server.now);
    let frames = [initial_window(16_384), window_update(1, 60_000)];
    assert_eq!(server.sent(), parse(&frames.concat()));
}

#[test]
fn a_slow_stream_gives_up_its_growth_at_once() {
    let mut server = Dialogue::open(Role::Server);
    server.feed(&data(1, FIRST)).unwrap();
    server.consume(FIRST);
    assert_eq!(server.connection.window_growth(), FIRST);

    server.connection.set_initial_window(16_384, server.now);
    server.feed(&data(1, 2 * FIRST)).unwrap();
    server.sent();
    server.wait(1);
    server.consume(FIRST);
    assert_eq!(
        (server.sent(), server.connection.window_growth()),
        (vec![], 0)
    );
}

#[test]
fn windows_return_to_their_usual_size_and_no_further() {
    let mut server = Dialogue::open(Role::Server);
    for size in [u32::MAX, 16_384, 16_384, u32::MAX] {
        server.connection.set_initial_window(size, server.now);
    }
    let frames = [16_384, FIRST_STREAM_WINDOW].map(initial_window);
    assert_eq!(server.sent(), parse(&frames.concat()));
}
