//! Finds the first matching rule at a cost that does not depend on how many rules there are.
//!
//! Each distinct pair of attribute and value in the rules is an [`Atom`]. A decision has two steps:
//!
//! 1. The [`Vocabulary`] looks each attribute of the request up once, in a table that suits the
//!    shape of its values, and yields the few atoms that are true of it.
//! 2. The [`Forest`] leads from those atoms to the rules anchored on them, and checks only those.
//!    A rule is anchored on its most selective condition. Where many rules still share an anchor,
//!    they are divided again by their next best condition.

mod build;
pub(crate) mod facts;
mod forest;
pub(crate) mod linear;
mod namespaces;
mod networks;
pub(crate) mod ports;
mod strings;
pub(crate) mod tables;
mod templates;
mod trie;
mod vocabulary;

pub(crate) use build::Builder;
pub(crate) use forest::{Forest, NodeId};
pub(crate) use vocabulary::Vocabulary;

/// One value of one attribute, such as "the path starts with `/api/`".
pub(crate) type Atom = u32;

/// A rule's place among all the rules of an engine. The lowest that matches decides.
pub(crate) type RuleId = u32;
