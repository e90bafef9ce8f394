//! Istio's three security resources, read from files and checked as Istio's admission checks them.

mod authorization;
mod document;
mod metadata;
mod peer;
mod reader;
mod request_authentication;
mod scope;
mod service_entry;
mod traps;
mod value;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

pub(crate) use metadata::Metadata;
pub(crate) use peer::{Mode, PeerAuthentication, PeerModes};

use crate::entry::ServiceEntry;
use crate::input::{self, Diagnostics, File};
use crate::jwt::JwtRule;
use crate::rule::Policy;
use crate::{PathNormalization, Target, Workload};

/// The mesh's settings, which give resources their meaning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// The namespace of resources that name none. Without it they are errors.
    pub default_namespace: Option<String>,
    /// Resources here apply to workloads in every namespace.
    pub root_namespace: String,
    /// Peers from any other trust domain are refused.
    pub trust_domain: String,
    /// How paths are cleaned before they are judged.
    pub path_normalization: PathNormalization,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            default_namespace: None,
            root_namespace: "istio-system".into(),
            trust_domain: "cluster.local".into(),
            path_normalization: PathNormalization::default(),
        }
    }
}

/// A valid set of AuthorizationPolicy, PeerAuthentication and RequestAuthentication resources.
#[derive(Debug)]
pub struct Resources {
    pub(crate) options: Options,
    pub(crate) authorization: Vec<Resource<Arc<Policy>>>,
    pub(crate) peer: Vec<Resource<PeerAuthentication>>,
    pub(crate) request: Vec<Resource<Vec<Arc<JwtRule>>>>,
    warnings: Diagnostics,
    entries: Vec<ServiceEntry>,
    /// Kept apart, since a proxy that only takes traffic in has no use for entries.
    entry_errors: Diagnostics,
}

#[derive(Debug)]
pub(crate) struct Resource<T> {
    pub metadata: Metadata,
    pub spec: T,
}

impl Resources {
    /// A set with no resources, which allows everything.
    pub fn empty(options: &Options) -> Self {
        Self {
            options: options.clone(),
            authorization: Vec::new(),
            peer: Vec::new(),
            request: Vec::new(),
            warnings: Diagnostics::default(),
            entries: Vec::new(),
            entry_errors: Diagnostics::default(),
        }
    }

    /// Reads a file or folder as [`input::read_path`] does, and parses it.
    pub fn load(path: &Path, options: &Options) -> Result<Self, Diagnostics> {
        Self::parse(&input::read_path(path)?, options)
    }

    /// Parses YAML or JSON files. Other kinds of resource in them are skipped.
    pub fn parse(files: &[File], options: &Options) -> Result<Self, Diagnostics> {
        let resources = document::read(files, options, document::Purpose::Enforce);
        if resources.warnings.errors() > 0 {
            return Err(resources.warnings.without_warnings());
        }
        Ok(resources)
    }

    /// Every error and warning, and the number of resources, with no workload in mind.
    ///
    /// A missing namespace is only a warning here, since it can be supplied on deployment.
    pub fn validate(files: &[File], options: &Options) -> (Diagnostics, usize) {
        let resources = document::read(files, options, document::Purpose::Validate);
        let count = resources.len();
        (resources.warnings, count)
    }

    /// What is valid but probably not meant.
    pub fn warnings(&self) -> &Diagnostics {
        &self.warnings
    }

    /// The external hosts among the files, unless one of their entries has an error.
    pub fn service_entries(&self) -> Result<&[ServiceEntry], Diagnostics> {
        match self.entry_errors.is_empty() {
            true => Ok(&self.entries),
            false => Err(self.entry_errors.clone()),
        }
    }

    /// All that the `targetRefs` of AuthorizationPolicies name.
    pub fn targets(&self) -> BTreeSet<&Target> {
        self.authorization
            .iter()
            .flat_map(|it| &it.metadata.targets)
            .collect()
    }

    /// The number of security resources.
    pub fn len(&self) -> usize {
        self.authorization.len() + self.peer.len() + self.request.len()
    }

    /// Whether there is no security resource at all.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A warning if none of them applies to `workload`, or none of the AuthorizationPolicies does.
    ///
    /// A wrong namespace or label is no error, and leaves the workload open to every caller.
    pub fn miss(&self, workload: &Workload) -> Option<String> {
        scope::miss(self, workload)
    }
}
