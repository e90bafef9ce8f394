//! Messages on a socket, in the clear or under mutual TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use culvert_codec::{Codec, Wiped};
use culvert_identity::Credentials;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use crate::error::Error;
use crate::socket::Socket;

/// It keeps a proxy's HBONE port, which has the same certificate, from standing in for either end.
const ALPN: &[u8] = b"culvert-handover";

/// The limit on a message that holds no unit.
pub(crate) const SMALL_MESSAGE: u32 = 256 * 1024;

/// rustls copies what it is given, and only a small copy is wiped when it is freed.
const RECORD: usize = 16 * 1024;

/// Writes `message` after its length.
pub(crate) fn send(to: &mut dyn Write, message: &impl Codec) -> Result<(), Error> {
    let bytes = culvert_codec::encode(message, Instant::now());
    let len = u32::try_from(bytes.len()).map_err(io::Error::other)?;
    to.write_all(&len.to_be_bytes())?;
    Ok(to.write_all(&bytes)?)
}

/// Reads a message of up to `limit` bytes.
pub(crate) fn receive<T: Codec>(from: &mut dyn Read, limit: u32) -> Result<T, Error> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len = u32::from_be_bytes(len);
    if len > limit {
        return Err(Error::Protocol("a message that is too large"));
    }
    let mut bytes = Wiped::from(vec![0; len as usize]);
    from.read_exact(&mut bytes)?;
    Ok(culvert_codec::decode(&bytes, Instant::now())?)
}

/// A socket whose other end has proved the same identity as this one.
///
/// Nothing is left in a buffer: when a write returns, its last byte is in the kernel. After a write
/// that fails, the channel must be dropped, which sends nothing more.
pub(crate) struct Channel {
    tls: Box<Connection>,
    pub(crate) socket: Socket,
    /// The version of the units' state that the two ends have agreed on.
    pub(crate) version: u32,
}

impl Channel {
    pub(crate) fn connect(
        socket: Socket,
        credentials: &Credentials,
        version: u32,
    ) -> Result<Self, Error> {
        let config = credentials.client_config(std::slice::from_ref(credentials.id()));
        let mut config = ClientConfig::clone(&config);
        config.alpn_protocols = vec![ALPN.to_vec()];
        let tls = ClientConnection::new(Arc::new(config), Ipv4Addr::LOCALHOST.into())?;
        Self::handshake(tls.into(), socket, credentials, version)
    }

    pub(crate) fn accept(
        socket: Socket,
        credentials: &Credentials,
        version: u32,
    ) -> Result<Self, Error> {
        let mut config = ServerConfig::clone(&credentials.server_config());
        config.alpn_protocols = vec![ALPN.to_vec()];
        let tls = ServerConnection::new(Arc::new(config))?;
        Self::handshake(tls.into(), socket, credentials, version)
    }

    fn handshake(
        mut tls: Connection,
        mut socket: Socket,
        credentials: &Credentials,
        version: u32,
    ) -> Result<Self, Error> {
        while tls.is_handshaking() || tls.wants_write() {
            tls.complete_io(&mut socket)?;
        }
        let chain = tls.peer_certificates().unwrap_or_default();
        match credentials.peer_identity(chain, &[]) {
            Err(error) => Err(Error::Proof(error.to_string())),
            Ok(id) if id != *credentials.id() => Err(Error::Proof(format!("it proved {id}"))),
            Ok(_) if tls.alpn_protocol() != Some(ALPN) => Err(Error::Protocol("no ALPN")),
            Ok(_) => Ok(Self {
                tls: Box::new(tls),
                socket,
                version,
            }),
        }
    }
}

impl Read for Channel {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls.reader().read(buf) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            self.tls.read_tls(&mut self.socket)?;
            self.tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = self.tls.writer().write(&bytes[..bytes.len().min(RECORD)])?;
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.socket)?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
