//! The flags that describe the mesh.

use culvert_policy::{Options, PathNormalization};

/// The settings of the mesh that the policies are for.
#[derive(clap::Args)]
#[command(next_help_heading = "Mesh")]
pub(super) struct MeshArgs {
    /// The namespace of resources that name none; in a check, also the workload's
    #[arg(long, short = 'n', value_name = "NAME", value_parser = namespace)]
    pub(super) namespace: Option<String>,
    /// The namespace whose policies apply to every workload
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    #[arg(default_value_t = Options::default().root_namespace)]
    pub(super) root_namespace: String,
    /// Peers from any other trust domain are refused [default: cluster.local, or with --config the certificate's]
    #[arg(long, value_name = "NAME")]
    pub(super) trust_domain: Option<String>,
    /// Another name of the trust domain. May be repeated
    #[arg(
        long = "trust-domain-alias",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub(super) trust_domain_aliases: Vec<String>,
    /// base, merge-slashes or decode-and-merge-slashes
    #[arg(long, value_name = "MODE", default_value = "base")]
    pub(super) path_normalization: PathNormalization,
}

impl MeshArgs {
    pub(super) fn options(&self) -> Options {
        Options {
            default_namespace: self.namespace.clone(),
            root_namespace: self.root_namespace.clone(),
            trust_domain: (self.trust_domain.clone()).unwrap_or(Options::default().trust_domain),
            trust_domain_aliases: self.trust_domain_aliases.clone(),
            path_normalization: self.path_normalization,
            ..Options::default()
        }
    }
}

/// No policy can be in a namespace with any other name, so its workloads would seem open.
pub(super) fn namespace(name: &str) -> Result<String, String> {
    let fits = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    match !name.is_empty() && name.bytes().all(fits) {
        true => Ok(name.into()),
        false => Err(format!(
            "{name:?} is not a namespace; use lower-case letters, digits and `-`"
        )),
    }
}
