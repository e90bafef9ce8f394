//! Reads the host that a client asks for from its first bytes.

use std::time::Duration;

use culvert_hbone::Stream;
use culvert_mesh::egress::{HostSource, Name, dns_name};
use culvert_proto::sniff::{ClientHelloReader, TLS_HANDSHAKE, http_host};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// A client sends its first bytes at once, so this allows for a lost packet or two.
const DEADLINE: Duration = Duration::from_secs(3);

/// rustls takes a ClientHello of 64 KiB, and small records add to that.
const MAX_CLIENT_HELLO_BYTES: usize = 96 * 1024;

/// Why a connection names no host.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PeekError {
    /// The client sent too little in time.
    #[error("it named no host in {DEADLINE:?}")]
    Silence,
    /// The client closed or reset its connection.
    #[error("it ended before it named a host")]
    Ended,
    /// The port needs TLS.
    #[error("its first bytes are not a TLS ClientHello")]
    NotTls,
    /// The client speaks TLS, but names no server.
    #[error("its TLS ClientHello has no server name (SNI)")]
    NoServerName,
    /// The port needs HTTP.
    #[error("its first bytes are not an HTTP/1 request that names one host")]
    NotHttp,
}

/// A client's bytes, which will still be relayed.
pub trait Source {
    /// Appends some to `bytes`. False at the end.
    fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> impl Future<Output = bool>;
}

/// The bytes are taken, so whoever relays must send them first.
impl Source for TcpStream {
    async fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> bool {
        bytes.reserve(2048);
        matches!(self.read_buf(bytes).await, Ok(1..))
    }
}

/// The bytes stay in the tunnel.
impl Source for Stream {
    async fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> bool {
        self.peek(bytes).await
    }
}

/// Leaves what it has read in `bytes`.
pub async fn read(
    source: &mut impl Source,
    host_source: HostSource,
    bytes: &mut Vec<u8>,
) -> Result<Name, PeekError> {
    let read = async {
        let mut client_hello = ClientHelloReader::new(MAX_CLIENT_HELLO_BYTES);
        while source.read_ahead(bytes).await {
            let is_tls = bytes.first() == Some(&TLS_HANDSHAKE);
            let (host, host_source) = match host_source {
                HostSource::Tls | HostSource::Either if is_tls => {
                    (server_name(&mut client_hello, bytes)?, HostSource::Tls)
                }
                HostSource::Tls => return Err(PeekError::NotTls),
                HostSource::Http | HostSource::Either => (host_header(bytes)?, HostSource::Http),
            };
            if let Some(host) = host {
                return Ok(Name { host, host_source });
            }
        }
        Err(PeekError::Ended)
    };
    timeout(DEADLINE, Box::pin(read))
        .await
        .unwrap_or(Err(PeekError::Silence))
}

/// `None` until the whole ClientHello has come.
fn server_name(reader: &mut ClientHelloReader, bytes: &[u8]) -> Result<Option<String>, PeekError> {
    let Some(hello) = reader.read(bytes).map_err(|_| PeekError::NotTls)? else {
        return Ok(None);
    };
    let name = hello.server_name.as_deref().and_then(dns_name);
    name.map(Some).ok_or(PeekError::NoServerName)
}

/// `None` until the whole head has come.
fn host_header(bytes: &[u8]) -> Result<Option<String>, PeekError> {
    let host = http_host(bytes).map_err(|_| PeekError::NotHttp)?;
    (host.map(|host| dns_name(host).ok_or(PeekError::NotHttp))).transpose()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Gives its bytes a few at a time.
    struct Trickle<'a>(std::slice::Chunks<'a, u8>);

    impl Source for Trickle<'_> {
        async fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> bool {
            self.0.next().map(|chunk| bytes.extend(chunk)).is_some()
        }
    }

    async fn host(bytes: &[u8], step: usize, host_source: HostSource) -> Result<String, PeekError> {
        let name = read(
            &mut Trickle(bytes.chunks(step)),
            host_source,
            &mut Vec::new(),
        )
        .await;
        name.map(|name| name.host)
    }

    fn client_hello(name: &'static str, record_size: Option<usize>, padding: usize) -> Vec<u8> {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups = vec![rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768];
        let mut config = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = record_size;
        config.alpn_protocols = vec![vec![b'p'; 250]; padding / 250];
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut hello).unwrap();
        }
        hello
    }

    #[tokio::test]
    async fn a_client_hello_may_be_large_and_cut_anywhere() {
        for (record_size, padding, step) in [
            (None, 0, 1),
            (Some(32), 0, 7),
            (None, 40_000, 1448),
            (Some(64), 30_000, 1 << 16),
        ] {
            let hello = client_hello("DB.example.com", record_size, padding);
            assert_eq!(
                host(&hello, step, HostSource::Tls).await.unwrap(),
                "db.example.com"
            );
            let cut = &hello[..hello.len() - 1];
            assert_eq!(
                host(cut, step, HostSource::Tls).await,
                Err(PeekError::Ended)
            );
        }
    }

    #[tokio::test]
    async fn anything_else_is_refused_with_its_reason() {
        let by_address = client_hello("192.0.2.1", None, 0);
        assert_eq!(
            host(&by_address, 100, HostSource::Tls).await,
            Err(PeekError::NoServerName)
        );
        assert_eq!(
            host(&by_address, 100, HostSource::Http).await,
            Err(PeekError::NotHttp)
        );
        assert_eq!(host(b"G", 1, HostSource::Tls).await, Err(PeekError::NotTls));
        assert_eq!(
            host(b"\x16\x03\x01\0\x05\x01\0\0\x01\0", 1, HostSource::Tls).await,
            Err(PeekError::NotTls)
        );

        let request = b"GET / HTTP/1.1\r\nhOsT: Web.test:80\r\n\r\n";
        assert_eq!(
            host(request, 3, HostSource::Either).await.unwrap(),
            "web.test"
        );
        for request in [
            "GET / HTTP/1.0\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: *.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: 127.1\r\n\r\n",
        ] {
            assert_eq!(
                host(request.as_bytes(), 9, HostSource::Http).await,
                Err(PeekError::NotHttp),
                "{request}"
            );
        }
    }
}
