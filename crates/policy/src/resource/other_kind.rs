//! Resources that lie among the policy files, and that another crate reads.

use std::convert::Infallible;

use culvert_yaml::{Diagnostics, Node, Reader};

use super::Metadata;

/// A kind of resource that is read in the same pass as the security resources.
pub trait OtherKind: Clone {
    /// Its `kind`, for messages.
    const NAME: Option<&'static str>;

    /// Whether a resource is of this kind, or is a misspelling that must not be skipped.
    fn is_meant(api_version: &str, kind: &str) -> bool;

    /// `None` for a resource that is ignored, or whose errors `reader` has been told.
    fn read(
        reader: &mut Reader<'_>,
        resource: &Node<'_>,
        spec: &Node<'_>,
        metadata: &Metadata,
    ) -> Option<Self>;
}

/// The resources of an [`OtherKind`], unless one has an error. That does not fail the security
/// resources, since only some proxies use the other kind.
pub type Others<T> = Result<Vec<T>, Diagnostics>;

/// Every other kind is skipped.
impl OtherKind for Infallible {
    const NAME: Option<&'static str> = None;

    fn is_meant(_: &str, _: &str) -> bool {
        false
    }

    fn read(_: &mut Reader<'_>, _: &Node<'_>, _: &Node<'_>, _: &Metadata) -> Option<Self> {
        None
    }
}
