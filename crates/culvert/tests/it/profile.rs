//! The admin port's CPU profile.

use std::io::Read;

use crate::harness::pair::Pair;
use crate::harness::under_load;
use crate::harness::wire::{Wire, exchange_bulk};

#[test]
fn a_profile_names_the_workers_and_breaks_no_connection() {
    let pair = Pair::start("");
    let ask = |target: &str| {
        let mut wire = Wire::connect(pair.server.proxy.listener("admin"));
        wire.send(format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        wire
    };
    assert!(ask("/").message().body.contains("/debug/pprof/profile"));
    let refusal = ask("/debug/pprof/profile?seconds=0").message();
    assert_eq!(
        (refusal.status(), &*refusal.body),
        (400, "give seconds from 1 to 300\n")
    );

    let load = || {
        let (mut near, mut far) = pair.connect();
        exchange_bulk(&mut near, &mut far, 500_000);
    };
    under_load(load, |_| {
        let (wire, mut reply) = (ask("/debug/pprof/profile?seconds=1"), Vec::new());
        wire.stream().read_to_end(&mut reply).unwrap();
        let text = String::from_utf8_lossy(&reply);
        assert!(
            text.contains("worker-0") && text.contains("culvert_hbone"),
            "{text}"
        );
    });
}
