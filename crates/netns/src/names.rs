//! A DNS server for the pods, which knows only what it is told.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::net::{Shutdown, shutdown};

use crate::Pod;

const HEADER: usize = 12;
/// A longer reply is truncated over UDP.
const MAX_DATAGRAM: usize = 512;
const A: u16 = 1;
const AAAA: u16 = 28;

/// Answers A and AAAA queries on port 53 of a pod, over UDP and TCP, until it is dropped.
#[derive(Debug)]
pub struct NameServer {
    address: SocketAddr,
    zone: Arc<Zone>,
    sockets: (UdpSocket, TcpListener),
}

#[derive(Debug, Default)]
struct Zone(Mutex<HashMap<String, Records>>);

#[derive(Debug, Default)]
struct Records {
    addresses: Vec<IpAddr>,
    ttl: u32,
    /// A queries so far, over UDP and over TCP.
    queries: [usize; 2],
}

impl NameServer {
    /// Starts with no names.
    pub fn start(pod: &Pod) -> io::Result<Self> {
        let address = SocketAddr::from((pod.ipv4(), 53));
        let udp = pod.enter(|| UdpSocket::bind(address))?;
        let tcp = pod.enter(|| TcpListener::bind(address))?;
        let server = Self {
            address,
            zone: Arc::default(),
            sockets: (udp.try_clone()?, tcp.try_clone()?),
        };
        let zone = server.zone.clone();
        thread::spawn(move || {
            let mut query = [0; MAX_DATAGRAM];
            // Unlike std's, this call takes the empty read that follows a shutdown.
            while let Ok((length @ 1.., _, Some(client))) =
                rustix::net::recvfrom(&udp, &mut query, rustix::net::RecvFlags::empty())
            {
                let reply = zone.answer(&query[..length], false);
                if let (Some(reply), Ok(client)) = (reply, SocketAddr::try_from(client)) {
                    let _ = udp.send_to(&reply, client);
                }
            }
        });
        let zone = server.zone.clone();
        thread::spawn(move || {
            while let Ok((stream, _)) = tcp.accept() {
                let _ = zone.answer_stream(stream);
            }
        });
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Gives `name` these addresses, for `ttl` seconds at a time. With none, it does not exist.
    pub fn set(&self, name: &str, addresses: &[IpAddr], ttl: u32) {
        let mut names = self.zone.names();
        let records = names.entry(name.to_owned()).or_default();
        (records.addresses, records.ttl) = (addresses.to_vec(), ttl);
    }

    /// How many A queries for a name that was [set](Self::set) have come over UDP, and over TCP.
    pub fn queries(&self, name: &str) -> [usize; 2] {
        self.zone.names().get(name).map_or([0; 2], |it| it.queries)
    }
}

/// Wakes the threads, which would otherwise keep the namespace alive.
impl Drop for NameServer {
    fn drop(&mut self) {
        let _ = shutdown(&self.sockets.0, Shutdown::Both);
        let _ = shutdown(&self.sockets.1, Shutdown::Both);
    }
}

impl Zone {
    fn names(&self) -> MutexGuard<'_, HashMap<String, Records>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer_stream(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut length = [0; 2];
        stream.read_exact(&mut length)?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut query)?;
        let reply = self.answer(&query, true).unwrap_or_default();
        stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat())
    }

    /// RFC 1035, section 4.1.
    fn answer(&self, query: &[u8], is_tcp: bool) -> Option<Vec<u8>> {
        let (mut labels, mut at) = (Vec::new(), HEADER);
        while let length @ 1.. = usize::from(*query.get(at)?) {
            labels.push(str::from_utf8(query.get(at + 1..=at + length)?).ok()?);
            at += 1 + length;
        }
        let question = query.get(HEADER..at + 5)?;
        let kind = u16::from_be_bytes([query[at + 1], query[at + 2]]);

        let (mut names, mut unknown) = (self.names(), Records::default());
        let records = names.get_mut(&labels.join(".")).unwrap_or(&mut unknown);
        records.queries[usize::from(is_tcp)] += usize::from(kind == A);
        let data = records.addresses.iter().filter_map(|ip| match (ip, kind) {
            (IpAddr::V4(ip), A) => Some(ip.octets().to_vec()),
            (IpAddr::V6(ip), AAAA) => Some(ip.octets().to_vec()),
            _ => None,
        });
        let mut answers = Vec::from_iter(data.map(|data| {
            let (name, kind_and_class) = ([0xc0, HEADER as u8], &question[question.len() - 4..]);
            let (ttl, length) = (records.ttl.to_be_bytes(), [0, data.len() as u8]);
            [&name, kind_and_class, &ttl, &length, &data].concat()
        }));

        // A response, with recursion desired and available.
        let mut flags = 0x8180;
        if records.addresses.is_empty() {
            flags |= 3;
        }
        if !is_tcp && HEADER + question.len() + answers.concat().len() > MAX_DATAGRAM {
            flags |= 0x200;
            answers.clear();
        }
        let counts = [flags, 1, answers.len() as u16, 0, 0].map(u16::to_be_bytes);
        Some(
            [
                &query[..2],
                counts.as_flattened(),
                question,
                &answers.concat(),
            ]
            .concat(),
        )
    }
}
