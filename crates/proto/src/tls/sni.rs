//! Learns the server name of a handshake, which rustls's unbuffered connection does not tell.

use std::sync::{Arc, OnceLock};

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// Prepares `config` for one handshake, and returns where its server name will appear.
pub(super) fn record_server_name(config: &mut ServerConfig) -> Arc<OnceLock<String>> {
    let name = Arc::<OnceLock<_>>::default();
    config.cert_resolver = Arc::new(Recorder {
        inner: config.cert_resolver.clone(),
        name: name.clone(),
    });
    name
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
