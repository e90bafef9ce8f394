//! rustls configurations from `-cacert`, `-cert`, `-key`, `-k` and `-mtls`.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, InconsistentKeys, RootCertStore,
    ServerConfig, SignatureScheme,
};

use crate::cli::TlsFlags;

/// The configuration of a client that offers the protocols in `alpn`.
pub(crate) fn client(flags: &TlsFlags, alpn: &[&[u8]]) -> anyhow::Result<Arc<ClientConfig>> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let verifier = Arc::new(Verifier::new(flags)?);
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match identity(flags)? {
        Some(identity) => builder.with_client_cert_resolver(identity),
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
    let Some(identity) = identity(flags)? else {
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
    let mut config = builder.with_cert_resolver(identity);
    config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
    Ok(Some(Arc::new(config)))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(culvert_identity::provider_with_p521())
}

fn identity(flags: &TlsFlags) -> anyhow::Result<Option<Arc<SingleCertAndKey>>> {
    match (flags.cert.is_empty(), flags.key.is_empty()) {
        (true, true) => return Ok(None),
        (false, false) => {}
        _ => bail!("-cert and -key go together; give both"),
    }
    let chain = certificates("cert", &flags.cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read("key", &flags.key)?)
        .with_context(|| format!("-key {} is not an unencrypted PEM private key", flags.key))?;
    let key = provider().key_provider.load_private_key(key);
    let key = key.with_context(|| format!("cannot use -key {}", flags.key))?;
    let identity = CertifiedKey::new(chain, key);
    // Other errors are for the peer to judge: Go accepts the version 1 certificates that
    // `openssl x509 -req` makes, and rustls cannot read them.
    ensure!(
        identity.keys_match() != Err(InconsistentKeys::KeyMismatch.into()),
        "-key {} is not the key of -cert {}",
        flags.key,
        flags.cert
    );
    Ok(Some(Arc::new(identity.into())))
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
    Ok(encoding_rs::UTF_8.decode(&pem).0.into_owned().into())
}

/// Decides which servers to talk to.
#[derive(Debug)]
struct Verifier {
    /// `None` with `-k`.
    roots: Option<RootCertStore>,
    /// The content of `-cacert`.
    given: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(flags: &TlsFlags) -> anyhow::Result<Self> {
        let (roots, given) = match &*flags.cacert {
            _ if flags.insecure => (None, Vec::new()),
            "" => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                (Some(roots), Vec::new())
            }
            path => (Some(roots(path)?), certificates("cacert", path)?),
        };
        let algorithms = provider().signature_verification_algorithms;
        Ok(Self {
            roots,
            given,
            algorithms,
        })
    }

    /// With `-k` anybody may answer, so a certificate that rustls cannot read is no obstacle.
    fn signature(
        &self,
        checked: Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots {
            Some(_) => checked,
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }
}

/// The refusal of a self-signed certificate from `openssl req -x509`, which marks itself as an
/// authority. webpki gives it only after it has found the dates in order.
fn is_authority(error: &rustls::Error) -> bool {
    let rustls::Error::InvalidCertificate(CertificateError::Other(other)) = error else {
        return false;
    };
    other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(leaf)?;
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                chain,
                now,
                self.algorithms.all,
            ) {
                // As in Go, a server may present the very certificate that the user trusts.
                Err(error) if is_authority(&error) && self.given.contains(leaf) => {}
                checked => checked?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signature(verify_tls12_signature(
            message,
            leaf,
            signature,
            &self.algorithms,
        ))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signature(verify_tls13_signature(
            message,
            leaf,
            signature,
            &self.algorithms,
        ))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
