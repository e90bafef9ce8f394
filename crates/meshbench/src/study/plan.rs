//! What the user asked for: all that it takes to build the same study again.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use culvert_results::go;
use culvert_yaml::File;
use serde::{Deserialize, Serialize};

use crate::cluster::ClusterInfo;
use crate::load::Sender;
use crate::place::LinkSpec;

pub(crate) const MAX_ROUNDS: u32 = 1000;
pub(crate) const MAX_PODS: u32 = 10_000_000;

const FILES: [(&str, &str); 6] = [
    (
        "security-policy",
        include_str!("../../studies/security-policy.yaml"),
    ),
    ("overhead", include_str!("../../studies/overhead.yaml")),
    ("egress", include_str!("../../studies/egress.yaml")),
    ("throughput", include_str!("../../studies/throughput.yaml")),
    ("encryption", include_str!("../../studies/encryption.yaml")),
    ("waypoint", include_str!("../../studies/waypoint.yaml")),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Source {
    #[default]
    Quick,
    Efficiency,
    Network,
    Upgrade,
    File {
        name: String,
        text: String,
    },
}

impl Source {
    pub(crate) fn built_in() -> impl Iterator<Item = (&'static str, Self)> {
        let files = FILES.map(|(name, text)| {
            (
                name,
                Self::File {
                    name: name.to_owned(),
                    text: text.to_owned(),
                },
            )
        });
        [
            ("quick", Self::Quick),
            ("efficiency", Self::Efficiency),
            ("network", Self::Network),
            ("upgrade", Self::Upgrade),
        ]
        .into_iter()
        .chain(files)
    }

    pub(crate) fn is_built_in(name: &str) -> bool {
        Self::built_in().any(|(known, _)| known == name)
    }

    /// The built-in study of this name, or else the file at this path.
    pub(crate) fn find(name: &str) -> Result<Self> {
        if let Some((_, source)) = Self::built_in().find(|(known, _)| *known == name) {
            return Ok(source);
        }
        let text = File::read(Path::new(name))?.text()?.into_owned();
        Ok(Self::File {
            name: name.to_owned(),
            text,
        })
    }
}

/// Which form of `quick` and `efficiency` is meant. Stored results open with the variants and the
/// targets that they were taken under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Revision {
    First,
    #[default]
    Second,
}

impl Revision {
    fn of_a_plan_without_one() -> Self {
        Self::First
    }
}

/// What a TLS load calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Target {
    /// loadgen's echo server
    #[default]
    Echo,
    /// A fresh mongod for each run
    Mongodb,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) source: Source,
    #[serde(default = "Revision::of_a_plan_without_one")]
    pub(crate) revision: Revision,
    /// Empty for all.
    pub(crate) measures: Vec<String>,
    /// Likewise.
    pub(crate) variants: Vec<String>,
    pub(crate) target: Target,
    pub(crate) full: bool,
    pub(crate) rounds: Option<u32>,
    pub(crate) duration: Option<Duration>,
    pub(crate) fleet: Option<u32>,
    /// Takes the place of what the study says of its links.
    #[serde(default)]
    pub(crate) link: LinkSpec,
    /// For the bulk loads of a study file.
    pub(crate) sender: Sender,
    /// Takes the place of the study's own place.
    pub(crate) cluster: Option<ClusterInfo>,
}

pub(crate) fn parse_length(text: &str) -> Result<Duration, String> {
    let length = go::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    (allowed.contains(&length).then_some(length)).ok_or_else(|| "give 100ms to 1h".to_owned())
}
