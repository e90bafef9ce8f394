//! Relays HTTP/1. Each head is parsed, judged and written anew, and each body is framed again, so
//! the application reads exactly the requests that policy saw.

mod body;
mod connection;
mod exchange;
mod reader;
#[cfg(test)]
mod tests;

pub(crate) use self::connection::Connection;
