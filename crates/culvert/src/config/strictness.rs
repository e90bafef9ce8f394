//! How much stricter than Istio verdicts are. The proxy and `policy check` read this alike.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, bail};
use culvert_identity::SpiffeId;
use culvert_policy::{Strictness, TrustedProxies};
use ipnet::IpNet;
use serde::Deserialize;

use super::Env;

/// The lists that are given override those of the environment.
pub(crate) fn resolve(
    addresses: Option<&[Network]>,
    principals: Option<&[Principal]>,
    env: &Env,
) -> Result<(Strictness, TrustedProxies)> {
    let strictness = env.parse("CULVERT_STRICTNESS", "strict or istio", |it| {
        it.parse().ok()
    })?;
    let strictness = strictness.unwrap_or_default();
    let addresses = addresses.map(<[_]>::to_vec).or(env.parse(
        "CULVERT_TRUSTED_PROXIES",
        "addresses or CIDR blocks with commas between, like 10.1.0.0/16,10.2.0.7",
        list,
    )?);
    let principals = principals.map(<[_]>::to_vec).or(env.parse(
        "CULVERT_TRUSTED_PROXY_PRINCIPALS",
        "identities with commas between, like cluster.local/ns/istio-system/sa/ingress",
        list,
    )?);
    if strictness == Strictness::Istio && (addresses.is_some() || principals.is_some()) {
        bail!(
            "CULVERT_STRICTNESS=istio believes every caller's x-forwarded-for, so a list of \
             trusted proxies would limit nothing; remove one of the two"
        );
    }
    let proxies = TrustedProxies {
        addresses: addresses.into_iter().flatten().map(|it| it.0).collect(),
        principals: principals.map(|all| all.into_iter().map(|it| it.0).collect()),
    };
    Ok((strictness, proxies))
}

fn list<T: FromStr>(text: &str) -> Option<Vec<T>> {
    text.split(',').map(|item| item.parse().ok()).collect()
}

/// A CIDR block, or one address.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Network(IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let address = text.parse().map(|ip: IpAddr| ip.to_canonical().into());
        address.or_else(|_| text.parse()).map(Self).map_err(|_| {
            format!("{text:?} is not an IP address or CIDR block; write it like 10.1.0.0/16")
        })
    }
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// An identity, or a pattern with a star at one end, without `spiffe://`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Principal(String);

impl FromStr for Principal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let text = text.strip_prefix("spiffe://").unwrap_or(text);
        if !text.starts_with('*') && !text.ends_with('*') {
            SpiffeId::from_uri_or_principal(text).map_err(|error| error.to_string())?;
        }
        Ok(Self(text.to_owned()))
    }
}

impl TryFrom<String> for Principal {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
