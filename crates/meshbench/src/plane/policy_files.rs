//! A user's own Istio resources as the server's policy.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use culvert_policy::{NO_POLICIES_HELP, Options, Resources, Workload};
use culvert_yaml::File;

/// The files, and the two workloads that they were written for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PolicyFiles {
    /// Files or folders.
    pub(crate) paths: Vec<PathBuf>,
    pub(crate) namespace: String,
    pub(crate) labels: Option<BTreeMap<String, String>>,
    pub(crate) port: u16,
    /// The client's identity, without `spiffe://`.
    pub(crate) principal: String,
}

impl PolicyFiles {
    fn read(&self) -> Result<Vec<File>> {
        let mut files = Vec::new();
        for path in &self.paths {
            files.extend(culvert_yaml::read_path(path, NO_POLICIES_HELP)?);
        }
        Ok(files)
    }

    /// Fails if the policies pass the server by, since they would then seem to cost nothing.
    pub(crate) fn check(&self) -> Result<()> {
        let options = Options {
            default_namespace: Some(self.namespace.clone()),
            ..Options::default()
        };
        let workload = Workload {
            namespace: self.namespace.clone(),
            labels: self.labels.clone().unwrap_or_default(),
            ..Workload::default()
        };
        let resources = Resources::parse(&self.read()?, &options)?;
        match resources.miss(&workload) {
            Some(miss) => bail!("{miss}; give the policy's `namespace` and `labels`"),
            None if resources.is_empty() => bail!("its files hold no Istio security resource"),
            None => Ok(()),
        }
    }

    /// Their text, as one file.
    pub(super) fn join(&self) -> Result<String> {
        let mut text = String::new();
        for file in self.read()? {
            text.extend(["---\n", &file.text()?, "\n"]);
        }
        Ok(text)
    }
}
