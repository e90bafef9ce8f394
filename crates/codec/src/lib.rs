//! The binary format in which one process gives its state to another.
//!
//! A type joins the format through [`codec!`], beside its definition. The macro names every field,
//! so a new one does not compile until it is listed, and it takes the invariants that a decoded
//! value must meet.
//!
//! | Value | Bytes |
//! |---|---|
//! | An integer | LEB128, after zigzag coding if it is signed |
//! | A sequence, a map or a text | Its length, and then its items. A map's are in order of their keys |
//! | A struct, or a variant of an enum | A four-byte hash of the names of its fields, and then the fields |
//! | An [`Instant`](std::time::Instant) | Its distance from the moment of writing |
//!
//! The hashes make a reader refuse a layout that it does not know. Nothing is optional and nothing
//! is skipped. Decoding allocates in proportion to its input, and no type is recursive.

mod collections;
mod foreign;
mod macros;
mod scalars;
#[cfg(test)]
mod tests;
mod wiped;
mod wire;

#[doc(hidden)]
pub use macros::tag;
pub use wiped::Wiped;
pub use wire::{
    Codec, DecodeError, Reader, VERSION, Writer, decode, decode_version, encode, encode_version,
};
