//! The rustls configurations of an HBONE tunnel.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite, kx_group};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};

use crate::chain::ChainVerifier;
use crate::verify::{Client, Server, Verifier};
use crate::{ChainReport, SpiffeId};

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
    server: ConfigBuilder<ServerConfig, WantsVerifier>,
    client: ConfigBuilder<ClientConfig, WantsVerifier>,
    certificate: Arc<SingleCertAndKey>,
    pub(crate) chains: Arc<ChainVerifier>,
}

impl Configs {
    pub(crate) fn new(
        provider: Arc<CryptoProvider>,
        certified: CertifiedKey,
        roots: RootCertStore,
    ) -> Result<Self, rustls::Error> {
        let algorithms = provider.signature_verification_algorithms.all;
        Ok(Self {
            server: ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&TLS13])?,
            client: ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&TLS13])?,
            certificate: Arc::new(certified.into()),
            chains: Arc::new(ChainVerifier::new(roots, algorithms)),
        })
    }

    pub(crate) fn server(
        &self,
        own: &SpiffeId,
        aliases: &[String],
        report: &ChainReport,
    ) -> Arc<ServerConfig> {
        let expected = Client {
            in_trust_domain_of: own.clone(),
            aliases: aliases.to_vec(),
        };
        let mut config = (self.server.clone())
            .with_client_cert_verifier(self.verifier(expected, report))
            .with_cert_resolver(self.certificate.clone());
        config.alpn_protocols = vec![ALPN.to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.enable_secret_extraction = true;
        Arc::new(config)
    }

    pub(crate) fn client(&self, expected: &[SpiffeId], report: &ChainReport) -> Arc<ClientConfig> {
        let mut config = (self.client.clone().dangerous())
            .with_custom_certificate_verifier(self.verifier(Server::AnyOf(expected.into()), report))
            .with_client_cert_resolver(self.certificate.clone());
        config.alpn_protocols = vec![ALPN.to_vec()];
        config.enable_sni = false;
        config.resumption = Resumption::disabled();
        config.enable_secret_extraction = true;
        Arc::new(config)
    }

    fn verifier<E>(&self, expected: E, report: &ChainReport) -> Arc<Verifier<E>> {
        Arc::new(Verifier {
            chains: self.chains.clone(),
            algorithms: (self.client.crypto_provider()).signature_verification_algorithms,
            report: report.clone(),
            expected,
        })
    }
}
