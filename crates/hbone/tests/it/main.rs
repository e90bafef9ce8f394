//! The tunnel over real sockets, against itself and against `tokio-rustls` + `h2` in each role.

mod flows;
mod lifecycle;
mod link;
mod reference;
mod refusals;
