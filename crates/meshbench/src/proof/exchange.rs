//! One request through a variant, with meshbench at both ends to see what arrives.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rand::Rng;

use crate::http::{Connection, Message};
use crate::load::APPLICATION_PORT;
use crate::place::{Side, Testbed};
use crate::plane::Variant;
use crate::process::TIMEOUT;

/// Recurs in every body, so that plaintext can be told from ciphertext.
pub(super) const MARKER: &[u8] = b"meshbench-plaintext";

pub(super) enum Outcome {
    /// Both bodies arrived unchanged. The application saw this source address.
    Carried(IpAddr),
    /// The application got no byte, and the client got what this says.
    Refused(String),
}

/// Deploys `variant`, and sends `size` bytes each way.
pub(super) fn exchange(testbed: &Testbed, variant: &Variant, size: usize) -> Result<Outcome> {
    let address = testbed.address(Side::Server, APPLICATION_PORT)?;
    let listener = testbed.enter(Side::Server, || TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    let deployment = variant.deploy(testbed, address)?;
    let (entry, head) = (deployment.entry, deployment.request_head(size));
    let preamble = deployment.preamble.clone();
    let head = [&preamble, head.as_bytes()].concat();
    // A refusal can be so quick that it is `connect` that reports the reset.
    let stream = testbed.enter(Side::Client, || TcpStream::connect_timeout(&entry, TIMEOUT));

    let (upload, download, answered) = (body(size), body(size), AtomicBool::new(false));
    let (request, response) = thread::scope(|scope| {
        let application = scope.spawn(|| serve(&listener, &preamble, &download, &answered));
        let response = stream.and_then(|stream| call(stream, &head, &upload));
        let alive = deployment.check();
        // Closes whatever a proxy still holds open to the application.
        drop(deployment);
        answered.store(true, Ordering::SeqCst);
        let request = application.join().expect("the application does not panic");
        alive.map(|()| (request, response))
    })?;

    match (request.context("at the application")?, response) {
        (Some((source, request)), Ok(Some(response))) if response.is_ok() => {
            ensure!(request.body == upload, "the request arrived changed");
            ensure!(response.body == download, "the response arrived changed");
            Ok(Outcome::Carried(source))
        }
        (Some(_), Err(error)) => Err(error).context("the request arrived, but not its response"),
        (Some(_), Ok(_)) => bail!("the request arrived, but not its response"),
        (None, Ok(Some(response))) if response.is_ok() => {
            bail!("something other than the application answered")
        }
        (None, response) => refusal(response).map(Outcome::Refused),
    }
}

/// How a request that did not succeed was refused. A timeout, for example, does not count as a
/// refusal.
pub(crate) fn refusal(response: io::Result<Option<Message>>) -> Result<String> {
    match response {
        Ok(Some(response)) => Ok(response.first_line),
        Ok(None) => Ok("connection closed".to_owned()),
        Err(error) if is_reset(&error) => Ok("connection reset".to_owned()),
        Err(error) => Err(error).context("the request was neither carried nor refused"),
    }
}

pub(crate) fn call(stream: TcpStream, head: &[u8], body: &[u8]) -> io::Result<Option<Message>> {
    let mut connection = &Connection::new(stream)?;
    connection.write_all(&[head, body].concat())?;
    Message::read(connection, body.len())
}

/// Answers the first connection that sends anything, if one comes, and returns its source and its request.
fn serve(
    listener: &TcpListener,
    preamble: &[u8],
    body: &[u8],
    answered: &AtomicBool,
) -> io::Result<Option<(IpAddr, Message)>> {
    let mut first = [0];
    let (connection, source) = loop {
        let is_last_try = answered.load(Ordering::SeqCst);
        match listener.accept() {
            Ok((stream, source)) => {
                let connection = Connection::new(stream)?;
                // A health check, or a proxy that has refused the request, sends nothing.
                match (&connection).read(&mut first) {
                    Ok(1..) => break (connection, source),
                    Err(error) if !is_reset(&error) => return Err(error),
                    _ => {}
                }
            }
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Err(_) if is_last_try => return Ok(None),
            Err(_) => thread::sleep(Duration::from_millis(1)),
        }
    };
    let mut connection = &connection;
    let (mut arriving, mut start) = (first.chain(connection), vec![0; preamble.len()]);
    arriving.read_exact(&mut start)?;
    if start != preamble {
        return Err(io::Error::other("the ClientHello arrived changed"));
    }
    let request = Message::read(arriving, body.len())?;
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
    connection.write_all(&[head.as_bytes(), body].concat())?;
    Ok(request.map(|request| (source.ip(), request)))
}

fn is_reset(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

/// Random bytes, so that a lost or repeated piece shows, with the marker in each KiB.
pub(crate) fn body(size: usize) -> Vec<u8> {
    let mut body = vec![0; size];
    rand::rng().fill_bytes(&mut body);
    for piece in body.chunks_exact_mut(1024) {
        piece[..MARKER.len()].copy_from_slice(MARKER);
    }
    body
}
