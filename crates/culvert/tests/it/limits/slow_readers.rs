//! Readers that keep moving, though their buffers would be far above the memory ceiling.

use std::thread::sleep;
use std::time::Duration;

use socket2::SockRef;

use crate::harness::pair::Server;
use crate::harness::usage::MIB;
use crate::harness::wire::{Wire, fill};

/// Uploads on `count` connections, each read at 80 KiB/s at most. That frees too little of the proxy's
/// socket buffer to make it writable.
fn expect_no_reset(server: &Server, count: usize, call: impl Fn() -> Wire) {
    let listener = SockRef::from(server.application.listener());
    listener.set_recv_buffer_size(32 * 1024).unwrap();
    let connect = |_| {
        let caller = call();
        let socket = SockRef::from(caller.stream());
        socket.set_send_buffer_size(32 * 1024).unwrap();
        (caller, server.application.accept())
    };
    let (callers, mut readers): (Vec<_>, Vec<_>) = (0..count).map(connect).unzip();
    let mut most_held = 0;
    std::thread::scope(|scope| {
        let filling = scope.spawn(|| fill(&Vec::from_iter(&callers)));
        let mut rounds_left = 25;
        while rounds_left > 0 {
            rounds_left -= usize::from(filling.is_finished());
            readers.iter_mut().for_each(|it| it.expect([0; 16 * 1024]));
            most_held = most_held.max(server.proxy.limit_metric("used", "buffered_bytes"));
            sleep(Duration::from_millis(200));
        }
    });
    assert_eq!(server.proxy.limit_metric("hits_total", "buffered_bytes"), 0);
    assert!((MIB / 4..=4 * MIB).contains(&most_held), "{most_held}");
}

const CEILING: &[(&str, &str)] = &[("CULVERT_MAX_BUFFERED_BYTES", "4Mi")];

#[test]
fn slow_readers_of_a_tunnel_are_not_reset() {
    let server = Server::with_variables("", CEILING);
    let client = server.client_with_variables(&[]);
    expect_no_reset(&server, 32, || crate::harness::pair::call(&client));
}

#[test]
fn slow_readers_of_plaintext_are_not_reset() {
    let server = Server::with_variables("", CEILING);
    expect_no_reset(&server, 80, || server.call_in_plaintext());
}
