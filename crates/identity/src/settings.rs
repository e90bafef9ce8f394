//! The versions and algorithms that the process's TLS may use in the mesh.

use std::sync::OnceLock;

use rustls::SupportedProtocolVersion;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite, kx_group};
use rustls::version::{TLS12, TLS13};

static INSTALLED: OnceLock<TlsSettings> = OnceLock::new();

/// Whether this build has the FIPS module, and offers only what that approves.
pub const IS_FIPS: bool = cfg!(feature = "fips");

/// A departure from the usual TLS of the mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TlsSettings {
    /// Tunnels use TLS 1.3.
    #[default]
    Standard,
    /// They also accept TLS 1.2, with ECDHE and AES-GCM.
    WithTls12,
    /// Tunnels and calls to istiod use only TLS 1.3 with X25519MLKEM768.
    PostQuantum,
}

impl TlsSettings {
    /// Puts them in force for the process, like rustls's default provider. Only the first call counts,
    /// and it must come before any credentials are made.
    pub fn install(self) {
        INSTALLED.get_or_init(|| self);
    }

    /// Those in force.
    pub fn installed() -> Self {
        INSTALLED.get().copied().unwrap_or_default()
    }

    /// For calls to istiod.
    pub fn control_plane_provider(self) -> CryptoProvider {
        self.restrict(aws_lc_rs::default_provider())
    }

    /// ztunnel's suites and groups, in its order. Named here because Cargo features can change rustls's.
    pub(crate) fn tunnel_provider(self) -> CryptoProvider {
        let mut provider = CryptoProvider {
            cipher_suites: vec![
                cipher_suite::TLS13_AES_256_GCM_SHA384,
                cipher_suite::TLS13_AES_128_GCM_SHA256,
                cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
                cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
                cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
                cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
            ],
            kx_groups: vec![
                kx_group::X25519,
                kx_group::SECP256R1,
                kx_group::SECP384R1,
                kx_group::X25519MLKEM768,
            ],
            ..aws_lc_rs::default_provider()
        };
        let versions = self.tunnel_versions();
        (provider.cipher_suites).retain(|suite| versions.contains(&suite.version()));
        self.restrict(provider)
    }

    pub(crate) fn tunnel_versions(self) -> &'static [&'static SupportedProtocolVersion] {
        static BOTH: [&SupportedProtocolVersion; 2] = [&TLS13, &TLS12];
        match self {
            Self::WithTls12 => &BOTH,
            Self::Standard | Self::PostQuantum => &BOTH[..1],
        }
    }

    fn restrict(self, mut provider: CryptoProvider) -> CryptoProvider {
        if self == Self::PostQuantum {
            provider.kx_groups = vec![kx_group::X25519MLKEM768];
            (provider.cipher_suites).retain(|suite| suite.version() == &TLS13);
        } else if IS_FIPS {
            provider.kx_groups.retain(|group| group.fips());
        }
        provider
    }
}
