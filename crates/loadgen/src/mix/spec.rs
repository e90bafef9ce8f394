//! One request, as a target file describes it.

use anyhow::{Context, bail, ensure};
use bytes::Bytes;

use super::checks::Checks;

/// The settings of a target that vegeta's formats lack.
pub(super) const SETTINGS: [&str; 5] = [
    "name",
    "weight",
    "expect-status",
    "expect-body",
    "expect-json",
];
/// Weights count in thousandths.
const WEIGHT_SCALE: f64 = 1000.0;
const MAX_WEIGHT: f64 = 1e9;
const MAX_NAME: usize = 200;

/// A target. What it leaves out comes from the flags.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// Such as `line 3`.
    pub place: String,
    /// Empty if not given.
    pub method: String,
    /// Whole, or a path that starts with a slash.
    pub url: String,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
    /// If it has its own.
    pub body: Option<Body>,
    pub(crate) name: Option<String>,
    pub(super) weight: Option<u64>,
    pub(crate) checks: Checks,
    /// A browser's recording was not written by the user, so its braces mean nothing.
    pub(crate) is_recorded: bool,
}

/// Where a target's body is.
#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// In the target file itself.
    Inline(Bytes),
    /// In the file at this path.
    File(String),
}

impl Spec {
    pub(crate) fn weight(&self) -> u64 {
        self.weight.unwrap_or(WEIGHT_SCALE as u64)
    }

    /// Takes one of [`SETTINGS`].
    pub(super) fn set(&mut self, setting: &str, value: &str) -> anyhow::Result<()> {
        match setting {
            "name" => {
                let is_fit = (1..=MAX_NAME).contains(&value.trim().chars().count());
                ensure!(
                    is_fit && value.trim() != "*" && !value.contains(char::is_control),
                    "a name has 1 to {MAX_NAME} printable characters, and is not *"
                );
                let earlier = self.name.replace(value.trim().to_owned());
                ensure!(earlier.is_none(), "this target has a name already");
            }
            "weight" => {
                let weight = value.strip_suffix('%').unwrap_or(value).trim().parse().ok();
                let weight: f64 = weight
                    .filter(|it| *it == 0.0 || (1.0 / WEIGHT_SCALE..=MAX_WEIGHT).contains(it))
                    .context(
                        "a weight is a number such as 3 or 0.25, from 0.001 to 1000000000, or 0",
                    )?;
                let earlier = self.weight.replace((weight * WEIGHT_SCALE).round() as u64);
                ensure!(earlier.is_none(), "this target has a weight already");
            }
            "expect-status" => self
                .checks
                .add_statuses(&value.parse().map_err(anyhow::Error::msg)?),
            "expect-body" => self.checks.add_text(value)?,
            "expect-json" => self
                .checks
                .add_json(value.parse().map_err(anyhow::Error::msg)?),
            _ => bail!("{setting:?} is not one of {}", SETTINGS.join(", ")),
        }
        Ok(())
    }

    /// The messages do not quote a header, which may be a secret.
    pub(super) fn add_header(&mut self, name: &str, value: &str) -> anyhow::Result<()> {
        let name = http::HeaderName::try_from(name.trim()).ok();
        let name = name.context("a header's name is not valid")?;
        ensure!(
            http::HeaderValue::from_bytes(value.trim().as_bytes()).is_ok(),
            "the header {name} holds a control character"
        );
        // These follow from the body that is sent.
        if name != "content-length" && name != "transfer-encoding" {
            self.headers
                .push((name.to_string(), value.trim().to_owned()));
        }
        Ok(())
    }
}

/// Whether `text` starts as a target's URL must.
pub(super) fn is_url(text: &str) -> bool {
    ["http://", "https://", "/", "{env:"]
        .iter()
        .any(|start| (text.get(..start.len())).is_some_and(|text| text.eq_ignore_ascii_case(start)))
        && !text.starts_with("//")
}
