//! The security resources of all the files.

use std::collections::BTreeSet;
use std::sync::Arc;

use culvert_yaml::Diagnostics;

use super::rule::Policy;
use super::{Metadata, Options, PeerAuthentication, Target};
use crate::jwt::JwtRule;

/// A valid set of AuthorizationPolicy, PeerAuthentication and RequestAuthentication resources.
#[derive(Debug)]
pub struct Resources {
    pub(crate) options: Options,
    pub(crate) authorization: Vec<Resource<Arc<Policy>>>,
    pub(crate) peer: Vec<Resource<PeerAuthentication>>,
    pub(crate) request: Vec<Resource<Vec<Arc<JwtRule>>>>,
    pub(super) warnings: Diagnostics,
    /// Why the files look like an accident that would allow everything.
    pub(super) absent: Diagnostics,
}

#[derive(Debug)]
pub(crate) struct Resource<T> {
    pub metadata: Arc<Metadata>,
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
            absent: Diagnostics::default(),
        }
    }

    /// Fails if a file is blank, or if none has a resource for the proxy or says `# no policies`.
    pub fn require_content(&self) -> Result<(), Diagnostics> {
        match self.absent.is_empty() {
            true => Ok(()),
            false => Err(self.absent.clone()),
        }
    }

    /// What is valid but probably not meant.
    pub fn warnings(&self) -> &Diagnostics {
        &self.warnings
    }

    /// All that their `targetRefs` name.
    pub fn targets(&self) -> BTreeSet<&Target> {
        let authorization = self.authorization.iter().map(|it| &it.metadata);
        let all = authorization.chain(self.request.iter().map(|it| &it.metadata));
        all.flat_map(|it| &it.targets).collect()
    }

    /// The number of security resources.
    pub fn len(&self) -> usize {
        self.authorization.len() + self.peer.len() + self.request.len()
    }

    /// Whether there is no security resource at all.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
