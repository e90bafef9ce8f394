//! Which name an address belongs to.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;

use culvert_dns::Hosts;

use crate::Pod;
use crate::wire::{A, Udp, query, reply};

/// Runs `test` against a server that gives `pool.test` one of 192.0.2.1 to 192.0.2.4 in turn, and
/// fails for any other name. It counts the queries for that name's IPv4 address.
fn with_server(test: impl AsyncFnOnce(&Hosts, &AtomicU8)) {
    let (server, count) = (Udp::new(), Arc::new(AtomicU8::new(0)));
    let (address, turns): (SocketAddr, _) = (server.address(), count.clone());
    let thread = thread::spawn(move || {
        while let (asked, from) = server.receive()
            && !asked.is_empty()
        {
            let is_known = asked[12..].starts_with(b"\x04pool");
            let mut answer = reply(&asked, if is_known { 0 } else { 2 }, 0);
            if asked[12..] == query("pool.test", A)[12..] {
                let last = turns.fetch_add(1, Relaxed) % 4 + 1;
                answer[7] = 1;
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 0, 0, 4, 192, 0, 2, last]);
            }
            server.send(&answer, from);
        }
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    runtime.block_on(test(&Hosts::new(vec![address], "absent"), &count));
    Udp::new().send(&[], address);
    thread.join().unwrap();
}

fn ip(last: u8) -> IpAddr {
    [192, 0, 2, last].into()
}

#[test]
fn a_rotation_is_followed_until_it_gives_the_address_and_is_then_remembered() {
    with_server(async |hosts, queries| {
        for last in [4, 1, 2, 3] {
            let found = hosts
                .reverse(&Pod::default(), &["pool.test"], ip(last))
                .await;
            assert_eq!(found.names, ["pool.test"]);
            assert_eq!(queries.load(Relaxed), 4);
        }
    });
}

#[test]
fn a_strange_address_has_no_name_and_a_failure_is_told_from_that() {
    with_server(async |hosts, _| {
        let found = hosts
            .reverse(&Pod::default(), &["pool.test", "down.test"], ip(9))
            .await;
        assert!(found.names.is_empty(), "{found:?}");
        assert_eq!(found.pools, ["pool.test"]);
        let [(name, cause)] = &found.failures[..] else {
            panic!("{found:?}");
        };
        assert_eq!(
            (&**name, &**cause),
            ("down.test", "the name server answered SERVFAIL")
        );
    });
}
