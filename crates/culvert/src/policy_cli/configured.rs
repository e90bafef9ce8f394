//! What `--config` tells the policy commands about a proxy.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use culvert_policy::Options;
use culvert_yaml::File;

use super::mesh_args::MeshArgs;
use super::stdio::read_policies;
use crate::config::{Env, PolicySettings};

pub(super) struct Configured {
    pub(super) proxy: PolicySettings,
    pub(super) namespace: String,
    pub(super) options: Options,
}

impl Configured {
    /// The flags stand in for a certificate that is not at hand, and may not contradict one that is.
    pub(super) fn read(path: &Path, mesh: &MeshArgs) -> Result<Self> {
        let proxy = PolicySettings::read(path, &Env::new(std::env::vars_os()))?;
        let identity = proxy.identity.as_ref();
        let stated = (proxy.namespace.as_deref()).or(identity.map(|it| it.namespace()));
        let namespace = agree(stated, mesh.namespace.as_deref(), "namespace")?.context(
            "the configuration has no workload.namespace, nor a certificate that can be read; give --namespace",
        )?;
        let (stated, default) = (
            identity.map(|it| it.trust_domain()),
            Options::default().trust_domain,
        );
        let trust_domain = agree(stated, mesh.trust_domain.as_deref(), "trust-domain")?;
        let trust_domain = trust_domain.unwrap_or(&default);
        let mut options = proxy.source.options(namespace, trust_domain);
        (options.trust_domain_aliases).extend_from_slice(&mesh.trust_domain_aliases);
        Ok(Self {
            namespace: namespace.to_owned(),
            options,
            proxy,
        })
    }

    /// Reads `paths`, or without any, the configuration's `policies`.
    pub(super) fn policies(&self, paths: &[PathBuf]) -> Result<Vec<File>> {
        match (paths, &self.proxy.source.path) {
            ([], Some(path)) => read_policies(&[path]),
            ([], None) => bail!("the configuration has no `policies`; give their path"),
            _ => read_policies(paths),
        }
    }
}

fn agree<'a>(
    stated: Option<&'a str>,
    given: Option<&'a str>,
    flag: &str,
) -> Result<Option<&'a str>> {
    if let Some((stated, given)) = stated.zip(given) {
        ensure!(
            stated == given,
            "the configuration or its certificate says {stated:?}; leave out --{flag}"
        );
    }
    Ok(stated.or(given))
}
