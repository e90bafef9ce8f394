//! The ways out of the mesh, to a TLS server that has no proxy.

mod culvert;
mod envoy;
mod start;

use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use serde::Deserialize;

use super::Proxy;
use crate::place::EXTERNAL_HOST;

/// The five cases of Istio's study.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum EgressMode {
    /// The host's address is excluded from capture.
    Bypass,
    Sidecar,
    /// In plain TCP to a gateway, which routes by SNI.
    Gateway,
    GatewayMtls,
    /// As the last, for a host that only a wildcard declares.
    Wildcard,
}

impl EgressMode {
    pub(crate) fn has_gateway(self) -> bool {
        !matches!(self, Self::Bypass | Self::Sidecar)
    }

    pub(crate) fn has_mtls(self) -> bool {
        matches!(self, Self::GatewayMtls | Self::Wildcard)
    }
}

/// A sidecar that lets out only declared hosts, and the gateway that the mode needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Egress {
    pub(crate) proxy: Proxy,
    pub(crate) mode: EgressMode,
    /// False in the copy that a proof expects to refuse the client.
    pub(crate) admits_client: bool,
}

impl Egress {
    pub(crate) fn has_sni_proxy(self) -> bool {
        self.proxy != Proxy::Culvert && self.mode == EgressMode::Wildcard
    }

    /// The name or pattern that the mesh declares.
    fn declared_host(self) -> &'static str {
        match (self.mode, self.admits_client) {
            (EgressMode::Wildcard, _) => "*.db.example.com",
            (EgressMode::GatewayMtls, _) | (EgressMode::Sidecar | EgressMode::Gateway, true) => {
                EXTERNAL_HOST
            }
            // A bypass that did not work would then be refused.
            (EgressMode::Bypass, _) | (_, false) => "other.example.com",
        }
    }

    /// Who may use a gateway that has mutual TLS.
    fn allowed_principal(self) -> String {
        super::principal(if self.admits_client {
            "client"
        } else {
            "nobody"
        })
    }
}

/// What a TLS client of the external host sends first.
pub(super) fn client_hello() -> Result<Vec<u8>> {
    let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut hello = Vec::new();
    ClientConnection::new(Arc::new(config), EXTERNAL_HOST.try_into()?)?.write_tls(&mut hello)?;
    Ok(hello)
}
