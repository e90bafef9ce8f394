//! How flows share slow and long links. These count bytes and tunnels, and never time.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use culvert_testkit::netns::{Link, Pods, Shape};

use crate::harness::pair::{Server, call};
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Wire, converse};
use crate::harness::{CLIENT, SERVER, eventually};

/// A caller's end of a flow, and the application's.
type Flow = (Wire, Wire);

/// Two proxies on either side of a link. The client's has one worker, and so one pool of tunnels.
struct Path {
    client: Proxy,
    server: Server,
    pods: Pods,
    _link: Link,
}

impl Path {
    fn new(bits_per_second: u64, round_trip: Duration) -> Self {
        let (pods, _link) = Pods::shaped(Shape {
            rate: Some(bits_per_second),
            delay: round_trip / 2,
            ..Shape::default()
        })
        .unwrap();
        let ip = pods.server.ipv4().into();
        let server = pods.server.enter(|| Server::start_with(ip, "", ""));
        server.ca.write_dir(CLIENT, server.path("client"));
        let config = format!(
            "version: 1\nworkers: 1\ncertDir: client\nmetrics: 127.0.0.1:0\nforwards:\n\
             - {{listen: 127.0.0.1:0, to: '{}', hbone: '{}', identity: 'spiffe://{SERVER}'}}\n",
            server.authority(),
            server.proxy.listener("inbound"),
        );
        let path = server.path("client.yaml");
        let client = pods.client.enter(|| Proxy::with_config(&path, &config));
        Self {
            client,
            server,
            pods,
            _link,
        }
    }

    /// Opens `count` flows at one moment. The two ends in a pair may be of different flows.
    fn open(&self, count: usize) -> Vec<Flow> {
        let call_all = || Vec::from_iter((0..count).map(|_| call(&self.client)));
        let callers = self.pods.client.enter(call_all).into_iter();
        Vec::from_iter(callers.map(|caller| (caller, self.server.application.accept())))
    }

    #[track_caller]
    fn expect_tunnels(&self, count: usize) {
        let used = || self.client.limit_metric("used", "tunnels");
        eventually(&format!("{count} tunnels"), || {
            (self.pods.client.enter(used) == count).then_some(())
        });
    }
}

/// Transfers that go on until this is dropped.
struct Transfers {
    sockets: Vec<TcpStream>,
    received: Arc<[AtomicUsize]>,
}

impl Transfers {
    fn start(flows: Vec<Flow>, is_upload: bool) -> Self {
        let received = Arc::from_iter(flows.iter().map(|_| AtomicUsize::new(0)));
        let mut sockets = Vec::new();
        for (index, flow) in flows.into_iter().enumerate() {
            let (from, to) = sender_first(flow, is_upload);
            let both = || [&from, &to].map(|wire| wire.stream().try_clone().unwrap());
            sockets.extend(both());
            let ([mut from, mut to], received) = (both(), Arc::clone(&received));
            thread::spawn(move || io::copy(&mut io::repeat(0).take(1 << 30), &mut from));
            thread::spawn(move || {
                while let Ok(len @ 1..) = to.read(&mut [0; 4096]) {
                    received[index].fetch_add(len, Relaxed);
                }
            });
        }
        Self { sockets, received }
    }

    fn counts(&self) -> impl Iterator<Item = usize> {
        self.received.iter().map(|count| count.load(Relaxed))
    }

    /// Waits until each has moved `bytes` more, and returns what each did move.
    fn wait_for_each(&self, bytes: usize) -> Vec<usize> {
        let before = Vec::from_iter(self.counts());
        eventually("every transfer to get on", || {
            let moved = Vec::from_iter(self.counts().zip(&before).map(|(now, then)| now - then));
            moved.iter().all(|&len| len >= bytes).then_some(moved)
        })
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn sender_first((caller, application): Flow, is_upload: bool) -> (Wire, Wire) {
    match is_upload {
        true => (caller, application),
        false => (application, caller),
    }
}

#[test]
fn a_small_message_overtakes_transfers_which_share_the_rest_evenly() {
    for is_upload in [false, true] {
        let path = Path::new(4_000_000, Duration::ZERO);
        let (mut from, mut to) = sender_first(path.open(1).remove(0), is_upload);
        let transfers = Transfers::start(path.open(16), is_upload);
        transfers.wait_for_each(32 << 10);

        let mut ahead = [(); 15].map(|()| {
            let before: usize = transfers.counts().sum();
            from.send([1; 64]);
            to.expect([1; 64]);
            transfers.counts().sum::<usize>() - before
        });
        ahead.sort_unstable();
        // The link's queue holds 41 kB, and on a busy machine the socket may hold 70 kB. The
        // transfers have credit for 4 MiB.
        assert!(ahead[7] < 160 << 10, "{ahead:?}");

        let counts = transfers.wait_for_each(32 << 10);
        let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
        assert!(*most < 2 * least, "{counts:?}");
    }
}

#[test]
fn new_flows_leave_a_tunnel_that_is_congested_in_either_direction() {
    for is_upload in [false, true] {
        let path = Path::new(4_000_000, Duration::ZERO);
        let transfers = Transfers::start(path.open(4), is_upload);
        path.expect_tunnels(1);
        transfers.wait_for_each(96 << 10);

        let (mut caller, mut application) = path.open(1).remove(0);
        converse(&mut caller, &mut application);
        path.expect_tunnels(2);
        let _many = path.open(40);
        path.expect_tunnels(2);
    }
}

#[test]
fn flows_on_a_long_path_get_tunnels_of_their_own_up_to_a_bound() {
    let path = Path::new(100_000_000, Duration::from_millis(50));
    let _first = path.open(16);
    path.expect_tunnels(16);
    let _more = path.open(40);
    path.expect_tunnels(20);
}
