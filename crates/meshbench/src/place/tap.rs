//! Records a short exchange between the two sides, to show whether it is encrypted.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use culvert_netns::Pod;
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with, sockopt};

/// Far more than a proof sends.
const LIMIT: usize = 4 << 20;

/// The EtherType.
const IPV4: [u8; 2] = [0x08, 0x00];

type Recording = Arc<Mutex<Vec<u8>>>;

pub(super) enum Tap {
    /// A packet socket in one of our pods. Its buffer holds the packets until they are wanted.
    Packets(OwnedFd),
    /// A relay that the client side dials, since watching loopback would need root.
    Relay(Recording),
}

impl Tap {
    pub(super) fn new(pod: Option<&Pod>) -> io::Result<Self> {
        let Some(pod) = pod else {
            return Ok(Self::Relay(Recording::default()));
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = pod.enter(|| {
            socket_with(
                AddressFamily::PACKET,
                SocketType::RAW,
                flags,
                Some(eth::ALL),
            )
        })?;
        sockopt::set_socket_recv_buffer_size_force(&socket, LIMIT)?;
        Ok(Self::Packets(socket))
    }

    pub(super) fn path_to(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let Self::Relay(recording) = self else {
            return Ok(address);
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let front = listener.local_addr()?;
        let recording = Arc::downgrade(recording);
        thread::spawn(move || {
            while let Some(recording) = recording.upgrade() {
                // A connection that cannot be relayed is closed, and its proof fails.
                let _ = relay_next(&listener, address, &recording);
                thread::sleep(Duration::from_millis(2));
            }
        });
        Ok(front)
    }

    pub(super) fn recording(&self) -> Vec<u8> {
        match self {
            Self::Relay(recording) => (recording.lock())
                .unwrap_or_else(PoisonError::into_inner)
                .clone(),
            Self::Packets(socket) => {
                let (mut recording, mut frame) = (Vec::new(), vec![0; 1 << 17]);
                while let Ok(length) = rustix::io::read(socket, &mut frame) {
                    // Frames on `lo`, between a proxy and its application, have no MAC addresses.
                    // Packets on a tunnel's device have no Ethernet header at all.
                    let is_on_the_link = frame[..12] != [0; 12] && frame[12..14] == IPV4;
                    if is_on_the_link && recording.len() < LIMIT {
                        recording.extend(&frame[..length]);
                    }
                }
                recording
            }
        }
    }
}

fn relay_next(listener: &TcpListener, to: SocketAddr, recording: &Recording) -> io::Result<()> {
    let (client, _) = listener.accept()?;
    let server = TcpStream::connect(to)?;
    for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        let recording = recording.clone();
        thread::spawn(move || copy(from, to, &recording));
    }
    Ok(())
}

fn copy(mut from: TcpStream, mut to: TcpStream, recording: &Recording) {
    let mut buffer = [0; 16 << 10];
    let _ = to.set_nodelay(true);
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let mut recording = recording.lock().unwrap_or_else(PoisonError::into_inner);
        if recording.len() < LIMIT {
            recording.extend(&buffer[..length]);
        }
        drop(recording);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
