//! The client's end of the connections to endpoints, in each version of HTTP.

mod h1;
mod h2;
mod host;
mod pool;
mod stream;

pub use self::host::{DialError, Host, Transport};
pub(super) use self::pool::Pool;
pub(super) use self::stream::Upstream;
