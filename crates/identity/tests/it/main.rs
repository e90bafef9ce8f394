//! Handshakes between real configurations, and certificate folders as users leave them.

mod files;
mod handshake;

use std::time::Duration;

use culvert_identity::{Ca, SpiffeId, Validity};

const CLIENT: &str = "spiffe://cluster.local/ns/default/sa/client";
const SERVER: &str = "spiffe://cluster.local/ns/default/sa/server";

fn today() -> Validity {
    Validity::starting_now(Duration::from_secs(86_400))
}

fn new_ca() -> Ca {
    Ca::generate(today()).unwrap()
}

fn id(uri: &str) -> SpiffeId {
    uri.parse().unwrap()
}
