//! Reads the host that a client asks for from its first bytes.

use std::time::Duration;

use culvert_hbone::Stream;
use culvert_mesh::egress::Name;
use culvert_policy::entry::{Naming, dns_name};
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// A client sends its first bytes at once, so this allows for a lost packet or two.
const DEADLINE: Duration = Duration::from_secs(3);

/// rustls takes a ClientHello of 64 KiB, and small records add to that.
const MAX_BYTES: usize = 96 * 1024;
const MAX_HTTP_HEAD: usize = 16 * 1024;
const TLS_HANDSHAKE: u8 = 22;

/// Why a connection names no host.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(in crate::proxy) enum Nameless {
    #[error("it named no host in {DEADLINE:?}")]
    Silence,
    #[error("it ended before it named a host")]
    Ended,
    #[error("its first bytes are not a TLS ClientHello")]
    NotTls,
    #[error("its TLS ClientHello has no server name (SNI)")]
    NoServerName,
    #[error("its first bytes are not an HTTP/1 request that names one host")]
    NotHttp,
}

/// A client's bytes, which will still be relayed.
pub(super) trait Source {
    /// Appends some to `bytes`. False at the end.
    async fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> bool;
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
pub(super) async fn read(
    source: &mut impl Source,
    naming: Naming,
    bytes: &mut Vec<u8>,
) -> Result<Name, Nameless> {
    let read = async {
        let (mut acceptor, mut fed) = (Acceptor::default(), 0);
        while source.read_ahead(bytes).await {
            let is_tls = bytes.first() == Some(&TLS_HANDSHAKE);
            let (host, naming) = match naming {
                Naming::Tls | Naming::Either if is_tls => {
                    let fresh = &bytes[std::mem::replace(&mut fed, bytes.len())..];
                    match server_name(&mut acceptor, fresh)? {
                        None if bytes.len() > MAX_BYTES => return Err(Nameless::NotTls),
                        host => (host, Naming::Tls),
                    }
                }
                Naming::Tls => return Err(Nameless::NotTls),
                Naming::Http | Naming::Either => (http_host(bytes)?, Naming::Http),
            };
            if let Some(host) = host {
                return Ok(Name { host, naming });
            }
        }
        Err(Nameless::Ended)
    };
    timeout(DEADLINE, Box::pin(read))
        .await
        .unwrap_or(Err(Nameless::Silence))
}

/// `None` until the whole ClientHello has come.
fn server_name(acceptor: &mut Acceptor, mut fresh: &[u8]) -> Result<Option<String>, Nameless> {
    while !fresh.is_empty() {
        acceptor
            .read_tls(&mut fresh)
            .map_err(|_| Nameless::NotTls)?;
        if let Some(accepted) = acceptor.accept().map_err(|_| Nameless::NotTls)? {
            let name = accepted.client_hello().server_name().and_then(dns_name);
            return name.map(Some).ok_or(Nameless::NoServerName);
        }
    }
    Ok(None)
}

/// `None` until the whole head has come.
fn http_host(bytes: &[u8]) -> Result<Option<String>, Nameless> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(&bytes[..bytes.len().min(MAX_HTTP_HEAD)]) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HTTP_HEAD => return Ok(None),
        _ => return Err(Nameless::NotHttp),
    }
    // A server believes a target in absolute form over the header.
    let has_plain_target = request
        .path
        .is_some_and(|path| path.starts_with('/') || path == "*");
    let mut hosts = request
        .headers
        .iter()
        .filter(|it| it.name.eq_ignore_ascii_case("host"));
    let host = hosts
        .next()
        .filter(|_| hosts.next().is_none() && has_plain_target);
    let host = host.and_then(|host| str::from_utf8(host.value).ok()?.split(':').next());
    host.and_then(dns_name).map(Some).ok_or(Nameless::NotHttp)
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

    async fn host(bytes: &[u8], step: usize, naming: Naming) -> Result<String, Nameless> {
        let name = read(&mut Trickle(bytes.chunks(step)), naming, &mut Vec::new()).await;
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
                host(&hello, step, Naming::Tls).await.unwrap(),
                "db.example.com"
            );
            let cut = &hello[..hello.len() - 1];
            assert_eq!(host(cut, step, Naming::Tls).await, Err(Nameless::Ended));
        }
    }

    #[tokio::test]
    async fn anything_else_is_refused_with_its_reason() {
        let by_address = client_hello("192.0.2.1", None, 0);
        assert_eq!(
            host(&by_address, 100, Naming::Tls).await,
            Err(Nameless::NoServerName)
        );
        assert_eq!(
            host(&by_address, 100, Naming::Http).await,
            Err(Nameless::NotHttp)
        );
        assert_eq!(host(b"G", 1, Naming::Tls).await, Err(Nameless::NotTls));
        assert_eq!(
            host(b"\x16\x03\x01\0\x05\x01\0\0\x01\0", 1, Naming::Tls).await,
            Err(Nameless::NotTls)
        );

        let request = b"GET / HTTP/1.1\r\nhOsT: Web.test:80\r\n\r\n";
        assert_eq!(host(request, 3, Naming::Either).await.unwrap(), "web.test");
        for request in [
            "GET / HTTP/1.0\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: *.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: 127.1\r\n\r\n",
        ] {
            assert_eq!(
                host(request.as_bytes(), 9, Naming::Http).await,
                Err(Nameless::NotHttp),
                "{request}"
            );
        }
    }
}
