//! From files to a set of resources.

use std::convert::Infallible;
use std::sync::Arc;

use culvert_yaml::{Diagnostics, File};

use super::metadata::Purpose;
use super::{CachedFile, Options, OtherKind, Others, Resources, Workload, document, merge};

impl Resources {
    /// Parses YAML or JSON files. Other kinds of resource in them are skipped.
    pub fn parse(files: &[File], options: &Options) -> Result<Self, Diagnostics> {
        Ok(Self::parse_with::<Infallible>(files, options)?.0)
    }

    /// As [`Self::parse`], but also reads the resources of kind `T`.
    pub fn parse_with<T: OtherKind>(
        files: &[File],
        options: &Options,
    ) -> Result<(Self, Others<T>), Diagnostics> {
        let (resources, others) = Self::read(files, options, Purpose::Enforce);
        Ok((resources.unless_errors()?, others))
    }

    /// As [`Self::parse_with`], into a set that is fit to be compiled for `workload` alone.
    ///
    /// Each file keeps its result, without the rules for other workloads, for the next call.
    pub fn parse_for<T: OtherKind>(
        files: &[Arc<CachedFile<T>>],
        options: &Options,
        workload: &Workload,
    ) -> Result<(Self, Others<T>), Diagnostics> {
        let shared = Arc::new(options.clone());
        let parsed = (files.iter()).map(|file| (&***file, file.parse(&shared, workload)));
        let (resources, others) = merge::merge(&Vec::from_iter(parsed), options);
        Ok((resources.unless_errors()?, others))
    }

    /// Every error and warning, the number of security resources, and the valid resources of kind
    /// `T`, with no workload in mind.
    ///
    /// A missing namespace is only a warning here, since it can be supplied on deployment.
    pub fn validate<T: OtherKind>(
        files: &[File],
        options: &Options,
    ) -> (Diagnostics, usize, Vec<T>) {
        // For this purpose, the errors of `T` are among all the others.
        let (mut resources, others) = Self::read(files, options, Purpose::Validate);
        let count = resources.len();
        resources.warnings.append(&resources.absent);
        (resources.warnings, count, others.unwrap_or_default())
    }

    fn read<T: OtherKind>(
        files: &[File],
        options: &Options,
        purpose: Purpose,
    ) -> (Self, Others<T>) {
        let parse = |file| (file, document::parse(file, options, purpose, None).into());
        merge::merge(&Vec::from_iter(files.iter().map(parse)), options)
    }

    fn unless_errors(self) -> Result<Self, Diagnostics> {
        match self.warnings.errors() {
            0 => Ok(self),
            _ => Err(self.warnings.without_warnings()),
        }
    }
}
