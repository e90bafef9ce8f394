//! HPACK (RFC 7541), with no allocation for each field.
//!
//! The one standalone crate rebuilds its Huffman table for every string and cannot stop part-way
//! through a block, so a peer could make it spend seconds on one. It checks this one in tests.

mod decoder;
mod encoder;
mod huffman;
mod table;
#[cfg(test)]
mod tests;

pub use decoder::Decoder;
pub use encoder::{Encoder, Indexing};
pub(super) use encoder::{NO_TABLE, encode};
pub use table::field_size;
