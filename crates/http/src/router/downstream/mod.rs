//! The server's end of a caller's connection, in each version of HTTP.

mod backlog;
pub(super) mod h1;
pub(super) mod h2;
