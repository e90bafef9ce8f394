//! Messages and sockets, as the other ends use them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use domain::base::{Message, ParsedName};
use domain::rdata::AllRecordData;

pub(crate) const A: u16 = 1;
pub(crate) const AAAA: u16 = 28;
pub(crate) const SRV: u16 = 33;

const DEADLINE: Option<Duration> = Some(Duration::from_secs(60));

/// With the id 0x1234, and recursion desired.
pub(crate) fn query(name: &str, kind: u16) -> Vec<u8> {
    let mut bytes = vec![0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.').chain([""]) {
        bytes.push(label.len() as u8);
        bytes.extend(label.bytes());
    }
    [&bytes, &kind.to_be_bytes()[..], &[0, 1]].concat()
}

/// Adds an OPT record, with the DO bit.
pub(crate) fn with_edns(mut query: Vec<u8>, size: u16, version: u8) -> Vec<u8> {
    query[11] = 1;
    let [high, low] = size.to_be_bytes();
    query.extend([0, 0, 41, high, low, 0, version, 0x80, 0, 0, 0]);
    query
}

/// A reply to `query` that no library would write again the same way.
pub(crate) fn reply(query: &[u8], code: u8, padding: usize) -> Vec<u8> {
    let mut bytes = query.to_vec();
    bytes[2] |= 0x80;
    bytes[3] = 0x60 | code;
    bytes.extend((0..padding).map(|index| index as u8));
    bytes
}

pub(crate) fn parse(bytes: &[u8]) -> Message<&[u8]> {
    Message::from_octets(bytes).unwrap()
}

/// The answer section, sorted, with each record as `owner data`.
pub(crate) fn records(reply: &[u8]) -> Vec<String> {
    let message = parse(reply);
    let section = message.answer().unwrap();
    let records = section.limit_to::<AllRecordData<_, ParsedName<_>>>();
    let mut lines: Vec<_> = records
        .map(|record| {
            let record = record.unwrap();
            assert_eq!(record.ttl().as_secs(), 30);
            format!("{} {}", record.owner(), record.data())
        })
        .collect();
    lines.sort();
    lines
}

pub(crate) struct Udp(UdpSocket);

impl Udp {
    pub(crate) fn new() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(DEADLINE).unwrap();
        Self(socket)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub(crate) fn send(&self, bytes: &[u8], to: SocketAddr) {
        self.0.send_to(bytes, to).unwrap();
    }

    #[track_caller]
    pub(crate) fn receive(&self) -> (Vec<u8>, SocketAddr) {
        let mut bytes = vec![0; 1 << 16];
        let (length, from) = self.0.recv_from(&mut bytes).unwrap();
        bytes.truncate(length);
        (bytes, from)
    }

    #[track_caller]
    pub(crate) fn ask(&self, query: &[u8], server: SocketAddr) -> Vec<u8> {
        self.send(query, server);
        self.receive().0
    }

    /// Replies to the next query with `code`, and returns the reply.
    #[track_caller]
    pub(crate) fn serve(&self, code: u8) -> Vec<u8> {
        let (query, from) = self.receive();
        let reply = reply(&query, code, 7);
        self.send(&reply, from);
        reply
    }
}

pub(crate) struct Tcp(pub(crate) TcpStream);

impl Tcp {
    pub(crate) fn connect(server: SocketAddr) -> Self {
        Self::new(TcpStream::connect(server).unwrap())
    }

    pub(crate) fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(DEADLINE).unwrap();
        Self(stream)
    }

    pub(crate) fn send(&mut self, message: &[u8]) {
        let length = message.len() as u16;
        self.0.write_all(&length.to_be_bytes()).unwrap();
        self.0.write_all(message).unwrap();
    }

    #[track_caller]
    pub(crate) fn receive(&mut self) -> Vec<u8> {
        let mut length = [0; 2];
        self.0.read_exact(&mut length).unwrap();
        let mut message = vec![0; u16::from_be_bytes(length).into()];
        self.0.read_exact(&mut message).unwrap();
        message
    }

    #[track_caller]
    pub(crate) fn expect_end(&mut self) {
        assert_eq!(self.0.read(&mut [0]).unwrap(), 0);
    }
}
