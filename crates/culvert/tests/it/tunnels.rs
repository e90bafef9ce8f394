//! A tunnel behaves as the TCP connection that it stands in for.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::mpsc;

use crate::harness::pair::{Pair, Server, call};
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{End, converse, exchange_bulk};
use crate::harness::{CLIENT, SERVER, pattern};
use crate::rules::deny_path;

/// Several times any window, and no multiple of a record or a frame.
const BULK: usize = 12 * 1024 * 1024 + 17;

fn carries_bulk(ip: IpAddr, client_layer: &str, server_layer: &str) {
    let server = Server::start_with(ip, "", &format!("recordLayer: {server_layer}"));
    server.ca.write_dir(CLIENT, server.path("client"));
    let hbone = server.proxy.listener("inbound");
    let client = server.client_with(
        "client",
        SERVER,
        hbone,
        &format!("recordLayer: {client_layer}"),
    );
    let (mut caller, mut application) = server.connect_through(&client);
    exchange_bulk(&mut caller, &mut application, BULK);
    caller.finish();
    application.expect_end(End::Fin);
    drop(application);
    caller.expect_end(End::Fin);
}

#[test]
fn bytes_arrive_intact_over_ipv4() {
    carries_bulk(Ipv4Addr::LOCALHOST.into(), "culvert", "culvert");
}

#[test]
fn bytes_arrive_intact_over_ipv6() {
    carries_bulk(Ipv6Addr::LOCALHOST.into(), "culvert", "culvert");
}

#[test]
fn the_record_layers_understand_each_other() {
    carries_bulk(Ipv4Addr::LOCALHOST.into(), "rustls", "culvert");
    carries_bulk(Ipv4Addr::LOCALHOST.into(), "culvert", "rustls");
}

#[test]
fn an_independent_client_is_served() {
    let server = Server::start("");
    server.ca.write_dir(CLIENT, server.path("client"));
    let certificate = Certificate::read(&server.path("client"));
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    let tunnel = Tunnel::open(stream, Some(&certificate), None).unwrap();
    let mut caller = tunnel.connect(server.authority(), b"").unwrap();
    let mut application = server.application.accept();
    let bytes = pattern(1_000_003, 3);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            application.expect(&bytes);
            application.send(&bytes);
        });
        caller.send(&bytes);
        caller.expect(&bytes);
    });
    drop(application);
    caller.expect_end(End::Fin);
}

#[test]
fn each_direction_closes_on_its_own() {
    let pair = Pair::start("");
    for caller_first in [true, false] {
        let (caller, application) = pair.connect();
        let (mut first, mut second) = if caller_first {
            (caller, application)
        } else {
            (application, caller)
        };
        first.send("question");
        first.finish();
        assert_eq!(second.rest(), ("question".into(), End::Fin));
        second.send("answer");
        first.expect("answer");
        second.send("more");
        drop(second);
        assert_eq!(first.rest(), ("more".into(), End::Fin));
    }
}

#[test]
fn a_reset_arrives_as_a_reset_and_spares_other_flows() {
    let pair = Pair::start("");
    let (mut bystander, mut its_application) = pair.connect();
    for caller_resets in [true, false] {
        let (mut caller, mut application) = pair.connect();
        converse(&mut caller, &mut application);
        let (resets, mut other) = if caller_resets {
            (caller, application)
        } else {
            (application, caller)
        };
        resets.reset();
        other.expect_end(End::Reset);
    }
    converse(&mut bystander, &mut its_application);
}

#[test]
fn the_death_of_a_proxy_resets_its_peers_flows() {
    let Pair { client, server } = Pair::start("");
    let (mut caller, mut application) = server.connect_through(&client);
    converse(&mut caller, &mut application);
    drop(client);
    application.expect_end(End::Reset);
}

#[test]
fn the_death_of_a_proxy_resets_its_own_flows_of_every_kind() {
    for policies in [String::new(), deny_path("/admin")] {
        let Pair { client, server } = Pair::start(&policies);
        let tunnelled = server.connect_through(&client);
        let mut flows = [
            tunnelled,
            (server.call_in_plaintext(), server.application.accept()),
        ];
        for (caller, application) in &mut flows {
            caller.send("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 1\r\n\r\n");
            application.head();
        }
        drop(server.proxy);
        for (mut caller, mut application) in flows {
            application.expect_end(End::Reset);
            caller.expect_end(End::Reset);
        }
    }
}

#[test]
fn a_server_that_speaks_first_is_heard() {
    let pair = Pair::start("");
    let (mut caller, mut application) = pair.connect();
    application.send("220 ready\r\n");
    caller.expect("220 ready\r\n");
}

#[test]
fn flows_share_one_tunnel() {
    let server = Server::start("");
    let hbone = server.proxy.listener("inbound");
    let counter = TcpListener::bind("127.0.0.1:0").unwrap();
    server.ca.write_dir(CLIENT, server.path("client"));
    let client = server.client_with("client", SERVER, counter.local_addr().unwrap(), "");
    let (dialled, tunnels) = mpsc::channel();
    std::thread::spawn(move || {
        for near in counter.incoming().map(Result::unwrap) {
            let far = TcpStream::connect(hbone).unwrap();
            dialled.send(()).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });

    for _ in 0..2 {
        let mut callers: Vec<_> = (0..20).map(|_| call(&client)).collect();
        callers
            .iter_mut()
            .zip(0u8..)
            .for_each(|(caller, number)| caller.send([number]));
        for _ in 0..callers.len() {
            let mut application = server.application.accept();
            let number = application.receive(1);
            application.send(number);
        }
        callers
            .iter_mut()
            .zip(0u8..)
            .for_each(|(caller, number)| caller.expect([number]));
    }
    assert_eq!(tunnels.try_iter().count(), 1);
}

#[test]
fn a_tunnel_and_its_streams_can_be_followed_at_debug() {
    let pair = Pair::with_variables("", &[("RUST_LOG", "info,tunnel=debug")]);
    drop(pair.connect());
    let client = ["CONNECT sent", "answer received", "stream closed"];
    let server = ["CONNECT received", "CONNECT answered", "stream closed"];
    for (proxy, steps) in [(&pair.client, client), (&pair.server.proxy, server)] {
        proxy.wait_for_log(&["tunnel established", r#""tunnel":1"#]);
        proxy.wait_for_log(&["stream closed"]);
        let lines = proxy.logged(&[r#""tunnel":1"#, r#""stream":1"#]);
        assert_eq!(Vec::from_iter(lines.iter().map(|it| &it["message"])), steps);
    }

    drop(pair.client);
    let server = &pair.server.proxy;
    let end = server.wait_for_log(&["tunnel ended"]);
    assert_eq!(end["hbone"]["tunnel"], 1);
}
