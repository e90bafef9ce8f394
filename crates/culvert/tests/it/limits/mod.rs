//! Past a limit, the offender is refused and counted, and its neighbour goes on being served.

mod counts;
mod frames;
mod inputs;
mod offender;
mod slow_readers;
mod windows;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::harness::CLIENT;
use crate::harness::pair::Server;
use crate::harness::tunnel::{Certificate, Stream, Tunnel};
use crate::harness::usage::MIB;
use crate::harness::wire::{Wire, dial};

/// Offenders call from 127.0.0.1.
const NEIGHBOUR: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// A server's proxy that dies if it grows by 48 MiB, and a caller that behaves.
///
/// Its application answers GET, and by default leaves any other connection unread.
struct Fixture {
    server: Server,
    certificate: Certificate,
    neighbour: Wire<Stream>,
}

impl Fixture {
    fn start(policies: &str, variables: &[(&str, &str)]) -> Self {
        let unread = Mutex::new(Vec::new());
        Self::with_application(policies, variables, move |stream| {
            unread.lock().unwrap().push(stream)
        })
    }

    /// `other` gets each connection that does not begin with GET.
    fn with_application(
        policies: &str,
        variables: &[(&str, &str)],
        other: impl Fn(TcpStream) + Send + Sync + 'static,
    ) -> Self {
        let server = Server::with_variables(policies, variables);
        server.proxy.cap_growth(48 * MIB);
        server.ca.write_dir(CLIENT, server.path("client"));
        let certificate = Certificate::read(&server.path("client"));

        // The listener gives up once nobody has called for the harness's deadline.
        let listener = server.application.listener().try_clone().unwrap();
        thread::spawn(move || {
            let other = Arc::new(other);
            for stream in listener.incoming().map_while(Result::ok) {
                let other = other.clone();
                thread::spawn(move || answer(stream, &*other));
            }
        });
        Self {
            neighbour: call_as_neighbour(&server, &certificate),
            server,
            certificate,
        }
    }

    /// Shows that the neighbour's connection goes on, and that it can make a new tunnel.
    #[track_caller]
    fn expect_neighbour_served(&mut self) {
        expect_served(&mut self.neighbour);
        call_as_neighbour(&self.server, &self.certificate);
    }

    fn tunnel(&self) -> Option<Tunnel> {
        let stream = dial(self.server.proxy.listener("inbound"), |_| Ok(()));
        Tunnel::open(stream, Some(&self.certificate), None).ok()
    }
}

fn answer(stream: TcpStream, other: impl Fn(TcpStream)) {
    let mut first = [0];
    match stream.peek(&mut first) {
        Ok(1) if first == *b"G" => {
            let mut wire = Wire::over(stream);
            while wire.has_more() {
                wire.serve();
            }
        }
        Ok(1) => other(stream),
        _ => {}
    }
}

#[track_caller]
fn call_as_neighbour(server: &Server, certificate: &Certificate) -> Wire<Stream> {
    let from = SocketAddr::from((NEIGHBOUR, 0)).into();
    let stream = dial(server.proxy.listener("inbound"), |socket| {
        socket.bind(&from)
    });
    let tunnel = Tunnel::open(stream, Some(certificate), None).unwrap();
    let mut wire = tunnel.connect(server.authority(), b"").unwrap();
    expect_served(&mut wire);
    wire
}

#[track_caller]
fn expect_served(wire: &mut Wire<impl Read + Write>) {
    assert_eq!(wire.get("/").status(), 200);
}
