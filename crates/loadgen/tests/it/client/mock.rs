//! Servers that follow a script. They end with the test process.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use socket2::{Domain, SockRef, Socket, Type};

use crate::harness::FREE;

pub(super) const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

pub(super) struct Mock {
    pub(super) address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// Runs `script` for each connection, on a thread of its own.
    pub(super) fn start(script: impl Fn(&mut Peer) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(FREE).unwrap();
        let mock = Self {
            address: listener.local_addr().unwrap(),
            requests: Arc::default(),
        };
        let (script, requests) = (Arc::new(script), mock.requests.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (script, requests) = (script.clone(), requests.clone());
                let stream = BufReader::new(stream);
                std::thread::spawn(move || script(&mut Peer { stream, requests }));
            }
        });
        mock
    }

    /// Answers every request with `reply`.
    pub(super) fn answering(reply: impl Into<String>) -> Self {
        let reply = reply.into();
        Self::start(move |peer| while peer.receive().is_some() && peer.send(&reply) {})
    }

    /// Answers after the pause that `delay` gives for the request's number.
    pub(super) fn delaying(delay: fn(usize) -> u64) -> Self {
        Self::start(move |peer| {
            while let Some((number, _)) = peer.receive() {
                std::thread::sleep(Duration::from_millis(delay(number)));
                peer.send(OK);
            }
        })
    }

    /// Runs `script` for each HTTP/2 connection.
    pub(super) fn h2(script: impl AsyncFn(H2) + Send + Sync + 'static) -> Self {
        Self::start(move |peer| {
            let stream = peer.stream.get_ref().try_clone().unwrap();
            stream.set_nonblocking(true).unwrap();
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(async {
                let stream = tokio::net::TcpStream::from_std(stream).unwrap();
                script(h2::server::handshake(stream).await.unwrap()).await;
            });
        })
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}/", self.address)
    }

    /// Every request so far, whole.
    pub(super) fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

pub(super) type H2 = h2::server::Connection<tokio::net::TcpStream, Bytes>;

pub(super) struct Peer {
    pub(super) stream: BufReader<TcpStream>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Peer {
    /// The next request, and how many came before it on all connections.
    pub(super) fn receive(&mut self) -> Option<(usize, String)> {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            self.stream
                .read_line(&mut request)
                .ok()
                .filter(|&n| n > 0)?;
        }
        let length = request
            .lines()
            .find_map(|line| line.strip_prefix("Content-Length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.stream.read_exact(&mut body).ok()?;
        request += &String::from_utf8_lossy(&body);
        let mut requests = self.requests.lock().unwrap();
        requests.push(request.clone());
        Some((requests.len() - 1, request))
    }

    /// Whether the client is still there.
    pub(super) fn send(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.stream.get_mut().write_all(bytes.as_ref()).is_ok()
    }

    /// Reads until the client leaves.
    pub(super) fn ignore(&mut self) {
        let _ = std::io::copy(&mut self.stream, &mut std::io::sink());
    }

    /// Makes the close a reset.
    pub(super) fn abort(&self) {
        let socket = SockRef::from(self.stream.get_ref());
        socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// A port that refuses connections, and that nobody else can take while the socket lives.
pub(super) fn closed_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&FREE.parse::<SocketAddr>().unwrap().into())
        .unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}
