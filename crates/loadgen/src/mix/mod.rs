//! What makes one call differ from the next: target files, placeholders and their data, and the
//! checks on replies. Nothing here touches the network.

mod checks;
mod data;
mod endpoints;
mod flags;
mod har;
mod json;
mod order;
mod spec;
mod targets;
mod template;
mod text;

pub(crate) use self::checks::{Checks, Inspector, Miss, Statuses};
pub use self::data::{Column, Data};
pub(crate) use self::data::{Cursor, Row};
pub(crate) use self::endpoints::group;
pub(crate) use self::flags::MixFlags;
pub(crate) use self::order::Order;
pub use self::spec::{Body, Spec};
pub use self::targets::parse as parse_targets;
pub use self::template::{Context, Placeholders, Template};
