//! Keeps what was parsed from a file for as long as the file is kept.

use std::convert::Infallible;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use culvert_yaml::File;

use super::document::{self, Parsed};
use super::metadata::Purpose;
use super::{Options, OtherKind};
use crate::Workload;

/// A file, with its last parse and the options that it was made under. Only the file is compared.
pub struct CachedFile<T = Infallible> {
    file: File,
    last: Mutex<Option<LastParse<T>>>,
}

type LastParse<T> = (Arc<Options>, Arc<Parsed<T>>);

impl<T: OtherKind> CachedFile<T> {
    /// Nothing is parsed until [`Resources::parse_for`](crate::Resources::parse_for) needs it.
    pub fn new(file: File) -> Arc<Self> {
        let last = Mutex::default();
        Arc::new(Self { file, last })
    }

    /// Parses the file, unless the last parse is good for these options and this workload.
    pub(super) fn parse(&self, options: &Arc<Options>, workload: &Workload) -> Arc<Parsed<T>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((earlier, parsed)) = &*last
            && means_the_same(parsed, earlier, options)
            && parsed.has_rules_for(workload, options)
        {
            return parsed.clone();
        }
        let parsed = Arc::new(document::parse(
            self,
            options,
            Purpose::Enforce,
            Some(workload),
        ));
        *last = Some((options.clone(), parsed.clone()));
        parsed
    }
}

/// The root namespace's resources serve workloads of every namespace with one parse.
fn means_the_same<T>(parsed: &Parsed<T>, earlier: &Options, now: &Options) -> bool {
    let in_this_namespace = || Options {
        default_namespace: now.default_namespace.clone(),
        ..earlier.clone()
    };
    earlier == now || (!parsed.lacks_a_namespace && in_this_namespace() == *now)
}

impl<T> Deref for CachedFile<T> {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl<T> PartialEq for CachedFile<T> {
    fn eq(&self, other: &Self) -> bool {
        self.file == other.file
    }
}

impl<T> Eq for CachedFile<T> {}

impl<T> fmt::Debug for CachedFile<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}
