//! The rustls configurations of an HBONE tunnel.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};

use crate::chain::ChainVerifier;
use crate::verify::{Client, Server, Verifier};
use crate::{ChainReport, SpiffeId, TlsSettings};

const ALPN: &[u8] = b"h2";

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
        let versions = TlsSettings::installed().tunnel_versions();
        Ok(Self {
            server: ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)?,
            client: ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(versions)?,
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
