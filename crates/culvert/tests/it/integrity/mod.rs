//! No byte is lost or changed, and no cut transfer looks complete, whatever else is going on.
//!
//! `CULVERT_TEST_SEED` chooses other flows.

mod http2;
mod tcp;

use std::cell::Cell;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use futures_util::future::join_all;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::net::TcpListener;
use tokio::task::LocalSet;
use tokio::time::sleep;

use crate::harness::pair::Server;
use crate::harness::proxy::Proxy;
use crate::harness::{CLIENT, SERVER, pattern};
use crate::rules::{check_tokens, deny_principal};

const AT_ONCE: usize = 24;
const FLOWS: std::ops::Range<u64> = 300..50_000;

/// What one end of a flow does.
struct Script {
    bytes: Vec<u8>,
    /// Resets after the last byte, where it would otherwise close.
    resets: bool,
    /// Sends nothing until the other end has closed.
    waits: bool,
    /// For the sizes of writes and reads, and the pauses between them.
    seed: u64,
}

/// The caller's part and the application's.
fn script(seed: u64) -> [Script; 2] {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let (resets, waits) = (rng.random_range(0..8), rng.random_range(0..6));
    [0, 1].map(|end| {
        // From nothing to several first windows, with every scale as likely.
        let scale = rng.random_range(0..=20);
        Script {
            bytes: pattern(rng.random_range(0..2 << scale), rng.random::<u32>().into()),
            resets: resets == end,
            waits: waits == end,
            seed: rng.random(),
        }
    })
}

async fn pace(rng: &mut Xoshiro256PlusPlus) -> usize {
    if rng.random_range(0..16) == 0 {
        sleep(Duration::from_millis(rng.random_range(1..30))).await;
    }
    let scale = rng.random_range(0..=18);
    rng.random_range(1..=1 << scale)
}

impl Script {
    /// An error in either direction ends both, since a socket reports a reset only once.
    async fn play<E>(
        &self,
        read: impl Future<Output = Result<(), E>>,
        write: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        if self.waits {
            read.await?;
            return write.await;
        }
        tokio::try_join!(read, write).map(drop)
    }

    /// Checks a piece that arrived after `count` bytes, and returns the new count.
    fn check(&self, count: usize, piece: &[u8]) -> usize {
        assert!(
            self.bytes[count..].starts_with(piece),
            "changed after {count} bytes"
        );
        count + piece.len()
    }

    /// Checks a clean end that arrived after `count` bytes.
    fn check_end(&self, count: usize) {
        assert!(
            !self.resets && count == self.bytes.len(),
            "a false end after {count} bytes"
        );
    }
}

/// The time during which things are being changed.
struct ChurnPeriod<'a> {
    is_over: &'a dyn Fn() -> bool,
}

impl ChurnPeriod<'_> {
    /// Plays flows, several at a time, until it is over and there have been enough. Returns how many.
    async fn play(&self, flow: impl AsyncFn(u64)) -> u64 {
        let first: u64 = std::env::var("CULVERT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
        let played = Cell::new(0);
        join_all((0..AT_ONCE).map(async |_| {
            while played.get() < FLOWS.start || (played.get() < FLOWS.end && !(self.is_over)()) {
                flow(first << 32 | played.replace(played.get() + 1)).await;
            }
        }))
        .await;
        played.get()
    }
}

fn reloads(server: &Server, client: &Proxy, inspection: &str) {
    for round in 0..2 {
        client.reload(|| server.ca.write_dir(CLIENT, server.path("client")));
        server.set_policies(
            &(deny_principal(&format!("cluster.local/ns/a/sa/{round}")) + inspection),
        );
        server
            .proxy
            .reload(|| server.ca.write_dir(SERVER, server.path("server")));
    }
}

fn upgrades(server: &Server, client: &Proxy, _: &str) {
    for _ in 0..10 {
        client.upgrade();
        server.proxy.upgrade();
    }
    for proxy in [client, &server.proxy] {
        assert_eq!(proxy.logged(&["refused:"]), [""; 0]);
        assert!(!proxy.logged(&["handed connections over"]).is_empty());
    }
}

/// `drive` is given the application's listener, and the ways to it through a tunnel and in plaintext.
fn flows_survive(
    inspection: &str,
    client_layer: &str,
    churn: fn(&Server, &Proxy, &str),
    drive: impl AsyncFnOnce(TcpListener, [SocketAddr; 2], ChurnPeriod<'_>),
) {
    let variables = [
        ("CULVERT_RECORDS_PER_KEY", "16"),
        ("ZTUNNEL_WORKER_THREADS", "2"),
        ("ZTUNNEL_CPU_LIMIT", "4"),
        ("CONNECTION_TERMINATION_DEADLINE", "10m"),
    ];
    let server = Server::with_variables(inspection, &variables);
    server.ca.write_dir(CLIENT, server.path("client"));
    let mut command = server.client_command(
        "client",
        SERVER,
        server.proxy.listener("inbound"),
        client_layer,
    );
    let client = Proxy::start(command.envs(variables));

    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            churn(&server, &client, inspection);
        });
        let listeners = [
            client.listener("forward"),
            server.proxy.listener("plaintext"),
        ];
        let application = server.application.listener().try_clone().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        application.set_nonblocking(true).unwrap();
        let period = ChurnPeriod {
            is_over: &|| changes.is_finished(),
        };
        LocalSet::new().block_on(&runtime, async {
            drive(
                TcpListener::from_std(application).unwrap(),
                listeners,
                period,
            )
            .await
        });
    });
    server.proxy.wait_for_use("buffered_bytes", 0);
    client.wait_for_use("buffered_bytes", 0);
}

#[test]
fn random_flows_survive_new_keys_certificates_and_policies() {
    flows_survive("", "", reloads, tcp::drive);
}

#[test]
fn so_do_opaque_ones_on_an_inspected_port_and_from_rustlss_records() {
    flows_survive(&check_tokens(), "recordLayer: rustls", reloads, tcp::drive);
}

#[test]
fn so_do_inspected_http2_streams() {
    flows_survive(&check_tokens(), "", reloads, http2::drive);
}

#[test]
fn random_flows_survive_twenty_upgrades() {
    flows_survive("", "", upgrades, tcp::drive);
}

#[test]
fn opaque_flows_on_an_inspected_port_survive_twenty_upgrades() {
    flows_survive(&check_tokens(), "", upgrades, tcp::drive);
}

#[test]
fn inspected_http2_streams_survive_twenty_upgrades() {
    flows_survive(&check_tokens(), "", upgrades, http2::drive);
}
