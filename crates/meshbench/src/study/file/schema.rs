//! A study file, as it is written.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use crate::load::Metric;
use crate::place::Place;
use crate::plane::{Action, EgressMode, Rule, Shape};

pub(super) type Id = Spanned<String>;

/// Read first, since a file of another version may have other fields.
#[derive(Deserialize)]
pub(super) struct Versioned {
    pub(super) version: Spanned<Whole>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Document {
    #[serde(rename = "version")]
    _version: Whole,
    pub(super) name: Id,
    pub(super) title: Option<String>,
    #[serde(default)]
    pub(super) introduction: String,
    pub(super) place: Place,
    pub(super) rounds: Option<Spanned<Whole>>,
    pub(super) duration: Option<Spanned<String>>,
    pub(super) full: Option<Full>,
    pub(super) link: Option<Spanned<Link>>,
    pub(super) backend: Option<Spanned<Command>>,
    pub(super) variants: Spanned<Vec<Spanned<Variant>>>,
    pub(super) loads: Spanned<Vec<Spanned<Load>>>,
    pub(super) measures: Spanned<Vec<Spanned<Measure>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Link {
    pub(super) rate: Option<Spanned<String>>,
    pub(super) delay: Option<Spanned<String>>,
    pub(super) loss: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Full {
    pub(super) rounds: Spanned<Whole>,
    pub(super) duration: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Variant {
    pub(super) id: Id,
    pub(super) label: Option<String>,
    pub(super) plane: Plane,
    pub(super) proxies: Option<Proxies>,
    pub(super) mtls: Option<bool>,
    pub(super) access_log: Option<bool>,
    pub(super) metrics: Option<bool>,
    pub(super) egress: Option<EgressMode>,
    #[serde(default)]
    pub(super) waypoint: bool,
    pub(super) program: Option<Spanned<String>>,
    pub(super) command: Option<Spanned<String>>,
    #[serde(default)]
    pub(super) env: Variables,
    /// A mapping for a proxy that meshbench knows, and text for a command.
    pub(super) config: Option<Spanned<serde_json::Value>>,
    pub(super) client: Option<Spanned<Command>>,
    pub(super) url: Option<Spanned<String>>,
    pub(super) policy: Option<Spanned<PolicyFiles>>,
}

pub(super) type Variables = BTreeMap<String, Spanned<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Command {
    pub(super) command: Spanned<String>,
    #[serde(default)]
    pub(super) env: Variables,
    pub(super) config: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PolicyFiles {
    pub(super) files: Spanned<Vec<String>>,
    pub(super) namespace: Option<String>,
    pub(super) labels: Option<BTreeMap<String, String>>,
    pub(super) port: Option<Spanned<Whole>>,
    pub(super) principal: Option<Spanned<String>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Plane {
    None,
    Culvert,
    Ztunnel,
    EnvoyHttp,
    EnvoyTcp,
    Wireguard,
    Ipsec,
    WireguardGo,
    Relay,
    IstioSidecar,
    Linkerd,
    Cni,
    Command,
    Url,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Proxies {
    Both,
    Server,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Load {
    pub(super) id: Id,
    #[serde(default)]
    pub(super) kind: Kind,
    pub(super) rate: Option<Spanned<Counts>>,
    pub(super) connections: Option<Spanned<Counts>>,
    pub(super) nodes: Option<Nodes>,
    #[serde(default)]
    pub(super) node_proxy: bool,
    pub(super) pods: Option<Spanned<Whole>>,
    pub(super) path: Option<Spanned<String>>,
    #[serde(default)]
    pub(super) headers: Variables,
    pub(super) targets: Option<String>,
    pub(super) data: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Nodes {
    Same,
    Different,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Kind {
    #[default]
    Http,
    Tls,
    Bulk,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Measure {
    pub(super) id: Id,
    pub(super) title: Option<String>,
    pub(super) variants: Option<Spanned<Vec<Id>>>,
    pub(super) policy: Option<Spanned<Policy>>,
    pub(super) link: Option<Spanned<Link>>,
    pub(super) loads: Spanned<Vec<Id>>,
    pub(super) figures: Spanned<Vec<Spanned<Metric>>>,
    pub(super) baseline: Option<Spanned<Baseline>>,
    #[serde(default)]
    pub(super) compare: Vec<Spanned<Compare>>,
    pub(super) fleet: Option<Spanned<Fleet>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Policy {
    pub(super) rule: Rule,
    pub(super) entries: Spanned<Counts>,
    pub(super) shape: Option<Shape>,
    pub(super) action: Option<Action>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Baseline {
    pub(super) variant: Id,
    pub(super) figures: Vec<Spanned<Metric>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Compare {
    pub(super) figure: Spanned<Metric>,
    pub(super) variants: Option<Spanned<Vec<Id>>>,
    pub(super) against: Option<Id>,
    pub(super) must: Option<Ratio>,
    #[serde(default)]
    pub(super) headline: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fleet {
    pub(super) pods: Spanned<Whole>,
}

/// One number, or a list of them to step through.
pub(super) struct Counts(pub(super) Vec<u64>);

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Counts {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a whole number, or a list of them")
    }

    fn visit_u64<E>(self, count: u64) -> Result<Self, E> {
        Ok(Self(vec![count]))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Whole(count)) = list.next_element()? {
            self.0.push(count);
        }
        Ok(self)
    }
}

/// Unlike `u64`, it says what was expected.
pub(super) struct Whole(pub(super) u64);

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for Whole {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a whole number such as 1000, with no quotes, point or separator")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }
}

pub(super) struct Ratio(pub(super) f64);

impl<'de> Deserialize<'de> for Ratio {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let ratio = f64::deserialize(deserializer).ok();
        let ratio = ratio.filter(|ratio| ratio.is_normal() && *ratio > 0.0);
        (ratio.map(Self)).ok_or_else(|| de::Error::custom("give a ratio above 0, such as 1.15"))
    }
}
