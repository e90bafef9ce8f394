//! Just enough HTTP/1.1 for proofs and idle connections. Nothing timed goes through here.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::plane::PATH;
use crate::process::{TIMEOUT, interrupt};

const MAX_HEAD: u64 = 16 << 10;
const MAX_HEADERS: usize = 100;

/// The start of a request to `entry`, for a body of `length` bytes.
pub(crate) fn request_head(
    entry: SocketAddr,
    authorization: Option<&str>,
    length: usize,
) -> String {
    let method = if length == 0 { "GET" } else { "POST" };
    let mut head = format!("{method} {PATH} HTTP/1.1\r\nHost: {entry}\r\n");
    if let Some(value) = authorization {
        head += &format!("Authorization: {value}\r\n");
    }
    head + &format!("Content-Length: {length}\r\n\r\n")
}

/// Where an `http` or `https` URL leads, as `host:port`.
pub(crate) fn host_and_port(url: &str) -> Option<String> {
    let url: http::Uri = url.parse().ok()?;
    let default = match url.scheme_str()? {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some(format!(
        "{}:{}",
        url.host()?,
        url.port_u16().unwrap_or(default)
    ))
}

/// A request or a response.
pub(crate) struct Message {
    /// `None` for a request.
    status: Option<u16>,
    pub(crate) first_line: String,
    pub(crate) body: Vec<u8>,
}

impl Message {
    /// Reads one whose body is at most `limit` bytes. `None` if the stream ends before it begins.
    pub(crate) fn read(stream: impl Read, limit: usize) -> io::Result<Option<Self>> {
        let mut reader = BufReader::new(stream);
        let (mut lines, mut head) = (reader.by_ref().take(MAX_HEAD), Vec::new());
        while lines.read_until(b'\n', &mut head)? > 0 {
            if let Some(mut message) = Self::parse_head(&head, limit)? {
                reader.read_exact(&mut message.body)?;
                return Ok(Some(message));
            }
        }
        match head.is_empty() {
            true => Ok(None),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// The message with room for its body, or `None` if `head` is not complete.
    fn parse_head(head: &[u8], limit: usize) -> io::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let (parsed, status) = if head.starts_with(b"HTTP/") {
            let mut response = httparse::Response::new(&mut headers);
            (response.parse(head), response.code)
        } else {
            (httparse::Request::new(&mut headers).parse(head), None)
        };
        if parsed.map_err(io::Error::other)?.is_partial() {
            return Ok(None);
        }
        let length = (headers.iter())
            .find(|header| header.name.eq_ignore_ascii_case("content-length"))
            .map_or("0".into(), |header| String::from_utf8_lossy(header.value));
        let length = (length.parse().ok())
            .filter(|length| *length <= limit)
            .ok_or_else(|| io::Error::other(format!("unexpected Content-Length {length:?}")))?;
        let text = String::from_utf8_lossy(head);
        Ok(Some(Self {
            status,
            first_line: text.lines().next().unwrap_or_default().to_owned(),
            body: vec![0; length],
        }))
    }

    pub(crate) fn is_ok(&self) -> bool {
        self.status == Some(200)
    }
}

/// Sends `request`, and returns the body of its answer, which must be a 200.
pub(crate) fn call(mut stream: impl Read + Write, request: &str) -> io::Result<Vec<u8>> {
    stream.write_all(request.as_bytes())?;
    match Message::read(stream, 1 << 20)? {
        Some(response) if response.is_ok() => Ok(response.body),
        Some(Message { first_line, .. }) => Err(io::Error::other(format!("got {first_line:?}"))),
        None => Err(io::Error::other("the connection closed with no answer")),
    }
}

/// A connection whose reads and writes give up when the study is interrupted or the peer is stuck.
pub(crate) struct Connection(TcpStream);

impl Connection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        let step = Some(Duration::from_millis(100));
        stream.set_read_timeout(step)?;
        stream.set_write_timeout(step)?;
        stream.set_nodelay(true)?;
        Ok(Self(stream))
    }

    fn retry(&self, mut step: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            interrupt::check().map_err(io::Error::other)?;
            match step(&self.0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for &Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.read(buffer))
    }
}

impl Write for &Connection {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_messages_are_read() {
        let whole = "HTTP/1.1 200 OK\r\nA: b\r\ncontent-length: 2\r\n\r\nhi";
        let message = Message::read(whole.as_bytes(), 2).unwrap().unwrap();
        assert!(message.is_ok());
        assert_eq!(message.body, b"hi");
        assert!(Message::read(whole.as_bytes(), 1).is_err());
        assert!(Message::read(io::empty(), 2).unwrap().is_none());
        assert!(Message::read(&whole.as_bytes()[..whole.len() - 1], 2).is_err());
        assert!(Message::read(&whole.as_bytes()[..17], 2).is_err());
    }

    #[test]
    fn only_a_response_with_status_200_is_ok() {
        let read = |text: &str| Message::read(text.as_bytes(), 0);
        for line in ["GET /echo HTTP/1.1", "HTTP/1.1 403 Forbidden"] {
            let message = read(&format!("{line}\r\n\r\n")).unwrap().unwrap();
            assert_eq!((message.is_ok(), &*message.first_line), (false, line));
        }
        assert!(read("HTTP/1.1 2000 OK\r\n\r\n").is_err());
    }
}
