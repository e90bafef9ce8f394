//! Proxies that are paused, and tunnels that fall silent.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use crate::harness::pair::{Pair, Server, call};
use crate::harness::wire::{converse, fill};
use crate::harness::{CLIENT, SERVER};

#[test]
fn connections_outlast_a_pause_of_either_proxy() {
    let quick_pings = [
        ("CULVERT_PING_INTERVAL", "1s"),
        ("CULVERT_PING_TIMEOUT", "1s"),
    ];
    let pair = Pair::with_variables("", &quick_pings);
    let [mut idle, (mut caller, mut application)] = [(); 2].map(|()| pair.connect());
    for proxy in [&pair.client, &pair.server.proxy] {
        let [up, down] = proxy.paused(|| {
            let sent = [&caller, &application].map(|wire| fill(&[wire]));
            thread::sleep(Duration::from_secs(3));
            sent
        });
        application.expect(vec![0; up]);
        caller.expect(vec![0; down]);
        converse(&mut idle.0, &mut idle.1);
    }
}

/// Forwards two connections to `to`. The first carries nothing while `gate` is locked for writing.
fn forward(to: SocketAddr, gate: Arc<RwLock<()>>) -> SocketAddr {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let copy = |from: &TcpStream, to: &TcpStream, gate: Arc<RwLock<()>>| {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                drop(gate.read());
                let _ = to.write_all(&bytes[..len]);
            }
        });
    };
    thread::spawn(move || {
        for gate in [gate, Arc::default()] {
            let (near, far) = (
                listener.accept().unwrap().0,
                TcpStream::connect(to).unwrap(),
            );
            copy(&near, &far, gate.clone());
            copy(&far, &near, gate);
        }
    });
    address
}

#[test]
fn new_connections_leave_a_silent_tunnel_and_its_open_ones_go_on() {
    let (server, gate) = (Server::start(""), Arc::default());
    let link = forward(server.proxy.listener("inbound"), Arc::clone(&gate));
    server.ca.write_dir(CLIENT, server.path("client"));
    let client = server.client_with("client", SERVER, link, "");
    let (mut caller, mut application) = server.connect_through(&client);
    converse(&mut caller, &mut application);

    let silence = gate.write().unwrap();
    caller.send("waited");
    let mut callers = [(); 5].map(|()| call(&client));
    callers.iter_mut().for_each(|caller| caller.send("new"));
    for _ in &callers {
        server.application.accept().expect("new");
    }
    drop(silence);
    application.expect("waited");
    converse(&mut caller, &mut application);
}
