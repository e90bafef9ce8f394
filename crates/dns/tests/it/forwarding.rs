//! Queries that go upstream, the bounds on them, and stopping.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use culvert_dns::Resolver;
use culvert_mesh::Registry;
use domain::base::iana::Rcode;
use socket2::{Domain, Socket, Type};

use crate::wire::{A, SRV, Tcp, Udp, parse, query, records, reply, with_edns};
use crate::{Proxy, registry, service};

fn mesh() -> Registry {
    registry([service("ours.test", &["192.0.2.1"])])
}

fn code(reply: &[u8]) -> Rcode {
    parse(reply).header().rcode()
}

#[test]
fn a_datagram_and_its_reply_pass_byte_for_byte() {
    let (upstream, client) = (Udp::new(), Udp::new());
    let proxy = Proxy::start(mesh(), &[upstream.address()]);
    let query = with_edns(query("_Http._tcp.Theirs.test", SRV), 1232, 0);
    let mut truncated = reply(&query, 0, 0);
    truncated[2] |= 2;
    let mut bare = reply(&query[..12], 1, 0);
    bare[4..].fill(0);
    for reply in [
        reply(&query, 0, 60_000),
        reply(&query, 2, 9),
        truncated,
        bare,
    ] {
        client.send(&query, proxy.udp);
        let (received, from) = upstream.receive();
        assert_eq!(received, query);
        upstream.send(&reply, from);
        assert!(client.receive().0 == reply);
    }
    let stats = proxy.stats();
    assert_eq!(
        (stats.requests, stats.forwarded, stats.forward_failures),
        (4, 4, 0)
    );
}

#[test]
fn a_stream_and_its_replies_pass_byte_for_byte() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(mesh(), &[upstream.local_addr().unwrap()]);
    let (mut client, theirs) = (Tcp::connect(proxy.tcp), query("theirs.test", SRV));
    client.send(&theirs);
    client.send(&query("ours.test", A));
    let mut server = Tcp::new(upstream.accept().unwrap().0);
    assert_eq!(server.receive(), theirs);
    let reply = reply(&theirs, 0, 65535 - theirs.len());
    server.send(&reply);
    assert!(client.receive() == reply);
    assert_eq!(records(&client.receive()), ["ours.test 192.0.2.1"]);
}

#[test]
fn only_the_servers_reply_to_that_query_is_passed_on() {
    let (upstream, client) = (Udp::new(), Udp::new());
    let proxy = Proxy::start(mesh(), &[upstream.address()]);
    let asked = query("theirs.test", A);
    client.send(&asked, proxy.udp);
    let (_, from) = upstream.receive();
    let mut other_id = reply(&asked, 0, 1);
    other_id[0] ^= 1;
    Udp::new().send(&reply(&asked, 0, 2), from);
    let right = reply(&asked, 0, 3);
    for datagram in [
        &other_id,
        &reply(&query("other.test", A), 0, 4),
        &asked,
        &right,
    ] {
        upstream.send(datagram, from);
    }
    assert_eq!(client.receive().0, right);
}

#[test]
fn a_silent_or_failing_server_is_passed_over() {
    let [silent, failing, working, client] = [(); 4].map(|()| Udp::new());
    let proxy = Proxy::start(mesh(), &[&silent, &failing, &working].map(Udp::address));
    client.send(&query("theirs.test", A), proxy.udp);
    failing.serve(2);
    let reply = working.serve(3);
    assert_eq!(client.receive().0, reply);
}

#[test]
fn a_query_that_nobody_answers_fails() {
    // Connected elsewhere, it refuses datagrams as a closed port does, and keeps the port ours.
    let (closed, silent) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Udp::new());
    closed.connect(silent.address()).unwrap();
    for upstream in [closed.local_addr().unwrap(), silent.address()] {
        let proxy = Proxy::start(mesh(), &[upstream]);
        let reply = Udp::new().ask(&query("theirs.test", A), proxy.udp);
        assert_eq!(code(&reply), Rcode::SERVFAIL);
        assert_eq!(proxy.stats().forward_failures, 1);
    }
}

#[test]
fn waiting_queries_are_bounded_and_do_not_hold_up_the_meshs_names() {
    // A query waits for 5 s at most. If a round takes that long, the first ones have made room.
    let round = || {
        let (upstream, client, late) = (Udp::new(), Udp::new(), Udp::new());
        let proxy = Proxy::start(mesh(), &[upstream.address()]);
        let start = Instant::now();
        for _ in 0..256 {
            client.send(&query("theirs.test", A), proxy.udp);
            upstream.receive();
        }
        assert_eq!(
            code(&late.ask(&query("theirs.test", A), proxy.udp)),
            Rcode::SERVFAIL
        );
        assert_eq!(
            records(&late.ask(&query("ours.test", A), proxy.udp)).len(),
            1
        );
        let stats = (proxy.stats(), proxy.resolver.shed());
        (start.elapsed() < Duration::from_secs(5)).then_some(stats)
    };
    let (stats, shed) = (0..5)
        .find_map(|_| round())
        .expect("the late query waited in every round");
    assert_eq!((stats.forwarded, shed, stats.forward_failures), (256, 1, 0));
}

#[test]
fn idle_connections_are_bounded_and_make_way() {
    let proxy = Proxy::start(mesh(), &[]);
    let mut idle: Vec<_> = (0..64).map(|_| Tcp::connect(proxy.tcp)).collect();
    idle[0].0.write_all(&[0, 40, 1]).unwrap();
    let mut client = Tcp::connect(proxy.tcp);
    client.send(&query("ours.test", A));
    assert_eq!(records(&client.receive()).len(), 1);
    let has_ended = |idle: &Tcp| {
        idle.0.set_nonblocking(true).unwrap();
        let peeked = idle.0.peek(&mut [0]);
        idle.0.set_nonblocking(false).unwrap();
        peeked.is_ok()
    };
    assert!(idle.iter().any(has_ended));
    idle.iter_mut().for_each(Tcp::expect_end);
}

#[test]
fn a_stopping_proxy_finishes_its_queries_and_leaves_new_ones_to_its_successor() {
    let shared = |address: SocketAddr| {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        socket.set_reuse_port(true).unwrap();
        socket.bind(&address.into()).unwrap();
        UdpSocket::from(socket)
    };
    let (upstream, client) = (Udp::new(), Udp::new());
    let start = |socket| {
        let resolver = Resolver::with_upstreams("cluster.local", vec![upstream.address()]);
        let proxy = Proxy::on(socket, resolver);
        proxy.describe(mesh());
        proxy
    };
    let old = start(shared(([127, 0, 0, 1], 0).into()));
    let mut idle = Tcp::connect(old.tcp);
    client.send(&query("theirs.test", A), old.udp);
    let (asked, from) = upstream.receive();
    let new = start(shared(old.udp));
    old.stop.cancel();
    idle.expect_end();
    assert!(TcpStream::connect(old.tcp).is_err());

    for _ in 0..32 {
        Udp::new().ask(&query("ours.test", A), old.udp);
    }
    assert_eq!(new.stats().requests, 32);
    upstream.send(&reply(&asked, 0, 1), from);
    assert_eq!(client.receive().0, reply(&asked, 0, 1));
    old.thread.join().unwrap();
}
