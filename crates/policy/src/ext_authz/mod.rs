//! The external authorizers of CUSTOM policies: how they are declared, and what they can answer.
//!
//! The engine says when one must be asked, and takes its answer. The call is made elsewhere.

mod answer;
mod authorizer;
mod names;
mod provider;
mod template;

pub use self::answer::{Answer, Denial, Edit, EditAction, Edits, Outcome, frames, is_reserved};
pub(crate) use self::authorizer::Authorizer;
pub use self::names::HeaderNames;
pub use self::provider::{HttpService, Protocol, Provider, Providers};
pub use self::template::Segment;
