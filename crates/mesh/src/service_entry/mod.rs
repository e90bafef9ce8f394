//! Istio's `ServiceEntry`, read from the policy files into a [`Service`](crate::Service).

mod conflict;
mod entry;
mod read;

use culvert_policy::{CachedFile, Options, Resources};
use culvert_yaml::{Diagnostics, File};

pub(crate) use self::conflict::check_conflicts;
pub use self::entry::ServiceEntry;

/// A file of security resources and entries, with its last parse.
pub type PolicyFile = CachedFile<ServiceEntry>;

/// Every error and warning in `files`, and the number of security resources and entries.
pub fn validate(files: &[File], options: &Options) -> (Diagnostics, usize) {
    let (mut found, resources, entries) = Resources::validate(files, options);
    found.append(&conflict::conflicts(&entries));
    (found, resources + entries.len())
}
