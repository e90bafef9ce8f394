//! Shows that a waypoint spreads the requests of one connection over all of a Service's endpoints.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, bail, ensure};
use socket2::SockRef;

use crate::http::{Connection, Message};
use crate::load::APPLICATION_PORT;
use crate::place::{ENDPOINTS, Side, Testbed};
use crate::plane::Variant;
use crate::process::TIMEOUT;

/// By chance, this many miss one of three endpoints less than once in 10^17 tries.
const REQUESTS: usize = 100;

pub(super) fn check(testbed: &Testbed, variant: &Variant) -> Result<String> {
    let address = testbed.address(Side::Server, APPLICATION_PORT)?;
    let listener = testbed.enter(Side::Server, || TcpListener::bind(address))?;
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
    let deployment = variant.deploy(testbed, address)?;
    let entry = deployment.entry;
    let client = testbed.enter(Side::Client, || TcpStream::connect_timeout(&entry, TIMEOUT))?;
    let mut client = &Connection::new(client)?;

    let mut unseen = BTreeSet::from(ENDPOINTS.map(IpAddr::from));
    for _ in 0..REQUESTS {
        client.write_all(deployment.request_head(0).as_bytes())?;
        let (stream, source) = listener.accept().context("no request arrived")?;
        ensure!(
            source.ip() == testbed.ip(Side::Gateway),
            "a request came from {source}, which is not the waypoint"
        );
        unseen.remove(&stream.local_addr()?.ip());
        let mut server = &Connection::new(stream)?;
        Message::read(server, 0)?;
        // The next request then comes on a connection of its own.
        server.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?;
        let response = Message::read(client, 0)?;
        ensure!(response.is_some_and(|it| it.is_ok()), "a response was lost");
        if unseen.is_empty() {
            let count = ENDPOINTS.len();
            return Ok(format!(
                "spread one connection's requests over {count} endpoints"
            ));
        }
    }
    bail!("none of {REQUESTS} requests reached {unseen:?}")
}
