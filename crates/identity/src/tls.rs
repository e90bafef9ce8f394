//! The rustls configurations of an HBONE tunnel.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite, kx_group};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::SpiffeId;
use crate::verify::{ClientVerifier, ServerVerifier};

const ALPN: &[u8] = b"h2";

/// ztunnel's suites and groups, in its order. Named here because Cargo features can change rustls's.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_AES_128_GCM_SHA256,
        ],
        kx_groups: vec![
            kx_group::X25519,
            kx_group::SECP256R1,
            kx_group::SECP384R1,
            kx_group::X25519MLKEM768,
        ],
        ..aws_lc_rs::default_provider()
    })
}

/// Sessions are never resumed: a resumed handshake would skip the checks of expiry and roots.
pub(crate) struct Configs {
    server: Arc<ServerConfig>,
    /// Accepts no server until it is given the expected identities.
    client: ClientConfig,
    roots: Arc<RootCertStore>,
}

impl Configs {
    pub(crate) fn new(
        provider: Arc<CryptoProvider>,
        id: &SpiffeId,
        certified: CertifiedKey,
        roots: RootCertStore,
    ) -> Result<Self, rustls::Error> {
        let roots = Arc::new(roots);
        let resolver = Arc::new(SingleCertAndKey::from(certified));

        let verifier = ClientVerifier::new(&provider, roots.clone(), id.clone())?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(resolver.clone());
        server.alpn_protocols = vec![ALPN.to_vec()];
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        server.enable_secret_extraction = true;

        let verifier = ServerVerifier::new(&provider, roots.clone(), &[]);
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(resolver);
        client.alpn_protocols = vec![ALPN.to_vec()];
        client.enable_sni = false;
        client.resumption = Resumption::disabled();
        client.enable_secret_extraction = true;

        Ok(Self {
            server: Arc::new(server),
            client,
            roots,
        })
    }

    pub(crate) fn verifier(&self, expected: &[SpiffeId]) -> ServerVerifier {
        ServerVerifier::new(self.client.crypto_provider(), self.roots.clone(), expected)
    }

    pub(crate) fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    pub(crate) fn client(&self, expected: &[SpiffeId]) -> Arc<ClientConfig> {
        let mut config = self.client.clone();
        config
            .dangerous()
            .set_certificate_verifier(Arc::new(self.verifier(expected)));
        Arc::new(config)
    }
}
