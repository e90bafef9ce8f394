//! The flags of commands that make pods.

use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::labels::LABELS;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Kubernetes")]
pub(crate) struct Flags {
    /// Run in the cluster of this kubectl context. The current context is never assumed
    // kubectl would take an empty name for the current context.
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) context: Option<String>,
    /// Print the manifests, and contact no cluster
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Where the images meshbench, culvert and culvert-capture are
    #[arg(long, value_name = "HOST/PATH", default_value = "localhost")]
    pub(super) repository: String,
    /// Their tag
    #[arg(long, default_value = "dev")]
    pub(super) tag: String,
    /// A Docker config.json with which to pull the images
    #[arg(long, value_name = "FILE")]
    pub(super) pull_secret: Option<PathBuf>,
    /// A label for every namespace that meshbench makes; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    pub(super) namespace_label: Vec<(String, String)>,
    /// Leave the namespaces in the cluster at the end
    #[arg(long)]
    pub(super) keep: bool,
}

/// [`Flags`], and those that only a study has.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Kubernetes")]
pub(crate) struct StudyFlags {
    #[command(flatten)]
    pub(crate) common: Flags,
    /// An image with `envoy` on its PATH, such as envoyproxy/envoy
    #[arg(long, value_name = "IMAGE")]
    pub(super) envoy_image: Option<String>,
    /// The client's node, and the server's where it differs [default: the first two that take pods]
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',')]
    pub(super) nodes: Vec<String>,
}

impl Flags {
    pub(super) fn image(&self, name: &str) -> String {
        format!(
            "{}/{name}:{}",
            self.repository.trim_end_matches('/'),
            self.tag
        )
    }
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    match LABELS.contains(&key) {
        true => Err("meshbench finds its namespaces by that label"),
        false => Ok((key.to_owned(), value.to_owned())),
    }
}
