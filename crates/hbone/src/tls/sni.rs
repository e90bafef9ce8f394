//! Learns the server name of a handshake, which rustls's unbuffered connection does not tell.

use std::sync::{Arc, OnceLock};

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// A copy of `config` for one handshake, and where that handshake's server name will appear.
pub(crate) fn record_server_name(
    config: &ServerConfig,
) -> (Arc<ServerConfig>, Arc<OnceLock<String>>) {
    let name = Arc::<OnceLock<_>>::default();
    let mut config = config.clone();
    config.cert_resolver = Arc::new(Recorder {
        inner: config.cert_resolver,
        name: name.clone(),
    });
    (Arc::new(config), name)
}

#[derive(Debug)]
struct Recorder {
    inner: Arc<dyn ResolvesServerCert>,
    name: Arc<OnceLock<String>>,
}

impl ResolvesServerCert for Recorder {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let Some(name) = hello.server_name() {
            // rustls refuses a second hello that names another server.
            self.name.get_or_init(|| name.to_ascii_lowercase());
        }
        self.inner.resolve(hello)
    }
}
