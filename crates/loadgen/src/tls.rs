//! rustls configurations from `-cacert`, `-cert`, `-key`, `-k` and `-mtls`.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use crate::cli::TlsFlags;

/// The configuration of a client that offers the protocols in `alpn`.
pub(crate) fn client(flags: &TlsFlags, alpn: &[&[u8]]) -> anyhow::Result<Arc<ClientConfig>> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let algorithms = provider().signature_verification_algorithms;
    let builder = if flags.insecure {
        let verifier = Arc::new(AnyServer(algorithms));
        builder
            .dangerous()
            .with_custom_certificate_verifier(verifier)
    } else if flags.cacert.is_empty() {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        builder.with_root_certificates(roots)
    } else {
        builder.with_root_certificates(roots(&flags.cacert)?)
    };
    let mut config = match identity(flags)? {
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .with_context(|| mismatch(flags))?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
    // As in Go, every connection pays for a full handshake.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

/// The configuration of a server that offers the protocols in `alpn`, or `None` without `-cert`.
pub(crate) fn server(
    flags: &TlsFlags,
    alpn: &[&[u8]],
) -> anyhow::Result<Option<Arc<ServerConfig>>> {
    let Some((chain, key)) = identity(flags)? else {
        ensure!(!flags.mtls, "-mtls needs -cert, -key and -cacert");
        return Ok(None);
    };
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = if flags.mtls {
        ensure!(!flags.cacert.is_empty(), "-mtls needs -cacert");
        let roots = Arc::new(roots(&flags.cacert)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider()).build()?;
        builder.with_client_cert_verifier(verifier)
    } else {
        builder.with_no_client_auth()
    };
    let mut config = builder
        .with_single_cert(chain, key)
        .with_context(|| mismatch(flags))?;
    config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
    Ok(Some(Arc::new(config)))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn identity(flags: &TlsFlags) -> anyhow::Result<Option<Identity>> {
    match (flags.cert.is_empty(), flags.key.is_empty()) {
        (true, true) => return Ok(None),
        (false, false) => {}
        _ => bail!("-cert and -key go together; give both"),
    }
    let chain = certificates("cert", &flags.cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read("key", &flags.key)?)
        .with_context(|| format!("-key {} is not an unencrypted PEM private key", flags.key))?;
    Ok(Some((chain, key)))
}

fn mismatch(flags: &TlsFlags) -> String {
    format!("cannot use -cert {} with -key {}", flags.cert, flags.key)
}

fn roots(path: &str) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(certificates("cacert", path)?);
    ensure!(usable > 0, "-cacert {path} holds no usable certificate");
    Ok(roots)
}

fn certificates(flag: &str, path: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(&read(flag, path)?).collect::<Result<Vec<_>, _>>();
    let found = found.with_context(|| format!("-{flag} {path} is not valid PEM"))?;
    ensure!(!found.is_empty(), "-{flag} {path} holds no PEM certificate");
    Ok(found)
}

fn read(flag: &str, path: &str) -> anyhow::Result<Vec<u8>> {
    let pem = std::fs::read(path).with_context(|| format!("cannot read -{flag} {path}"))?;
    Ok(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&pem).to_vec())
}

/// `-k`: any certificate will do, but the server must hold its key.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
