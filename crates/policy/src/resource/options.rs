//! The mesh's settings, which give resources their meaning.

use std::str::FromStr;

use ipnet::IpNet;

use crate::PathNormalization;
use crate::ext_authz::Providers;

/// The mesh's settings, which give resources their meaning.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// The namespace of resources that name none. Without it they are errors.
    pub default_namespace: Option<String>,
    /// Resources here apply to workloads in every namespace.
    pub root_namespace: String,
    /// Peers from any other trust domain are refused, unless it is an alias.
    pub trust_domain: String,
    /// Other names of the trust domain. A rule that names an identity in one matches it in all.
    pub trust_domain_aliases: Vec<String>,
    /// How paths are cleaned before they are authorized.
    pub path_normalization: PathNormalization,
    /// Whether requests that can be read in several ways must be admitted under each.
    pub strictness: Strictness,
    /// Whose `x-forwarded-for` is believed, under [`Strictness::Strict`].
    pub trusted_proxies: TrustedProxies,
    /// The protocols besides WebSocket to which an inspected request may upgrade.
    pub upgrades: Vec<String>,
    /// The external authorizers that CUSTOM policies can name. `None` in a tool that has not been told.
    pub providers: Option<Providers>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            default_namespace: None,
            root_namespace: "istio-system".into(),
            trust_domain: "cluster.local".into(),
            trust_domain_aliases: Vec::new(),
            path_normalization: PathNormalization::default(),
            strictness: Strictness::default(),
            trusted_proxies: TrustedProxies::default(),
            upgrades: Vec::new(),
            providers: None,
        }
    }
}

/// How a request that can be read in several ways is authorized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Strictness {
    /// It must be admitted however a server may read its path, and also under the caller's own
    /// address unless that is one of the [`TrustedProxies`].
    #[default]
    Strict,
    /// It gets Istio's verdict.
    Istio,
}

impl FromStr for Strictness {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "strict" => Ok(Self::Strict),
            "istio" => Ok(Self::Istio),
            _ => Err("expected strict or istio"),
        }
    }
}

/// The callers that may speak for another address through `x-forwarded-for`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TrustedProxies {
    /// Among callers with no mesh identity, those at these addresses.
    pub addresses: Vec<IpNet>,
    /// Among mesh callers, those that match one of these, written as a rule's `principals` are.
    /// `None` is all of them.
    pub principals: Option<Vec<String>>,
}
