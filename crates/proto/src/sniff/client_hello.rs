//! Reads the server name from the first bytes of a TLS connection.

use rustls::server::Acceptor;

/// The first byte of a TLS record that carries handshake messages.
pub const TLS_HANDSHAKE: u8 = 22;

/// What the proxy wants to know of a ClientHello.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientHello {
    /// The server name (SNI), in lower case.
    pub server_name: Option<String>,
}

/// The bytes are not a ClientHello, or it is longer than the reader's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a TLS ClientHello")]
pub struct InvalidClientHello;

/// Reads one ClientHello, which may span many records.
pub struct ClientHelloReader {
    acceptor: Acceptor,
    /// How many of the connection's bytes rustls has been given.
    consumed: usize,
    limit: usize,
}

impl ClientHelloReader {
    /// Makes a reader that gives up once `limit` bytes have come without a whole ClientHello.
    pub fn new(limit: usize) -> Self {
        Self {
            acceptor: Acceptor::default(),
            consumed: 0,
            limit,
        }
    }

    /// Takes all that the client has sent so far, and asks for more with `None`. Only the bytes
    /// that are new since the last call are parsed.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Option<ClientHello>, InvalidClientHello> {
        let mut fresh = &bytes[std::mem::replace(&mut self.consumed, bytes.len())..];
        while !fresh.is_empty() {
            let read = self.acceptor.read_tls(&mut fresh);
            read.map_err(|_| InvalidClientHello)?;
            if let Some(accepted) = self.acceptor.accept().map_err(|_| InvalidClientHello)? {
                let server_name = accepted.client_hello().server_name().map(str::to_owned);
                return Ok(Some(ClientHello { server_name }));
            }
        }
        match bytes.len() < self.limit {
            true => Ok(None),
            false => Err(InvalidClientHello),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_client_hello_is_refused_at_the_limit() {
        let start = b"\x16\x03\x01\x40\0\x01\0\x3f\xfc\x03\x03";
        let mut reader = ClientHelloReader::new(start.len());
        assert_eq!(reader.read(&start[..start.len() - 1]), Ok(None));
        assert_eq!(reader.read(start), Err(InvalidClientHello));
    }
}
