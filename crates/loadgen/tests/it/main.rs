//! Tests of the `loadgen` binary.

mod client;
#[path = "../harness/mod.rs"]
mod harness;
mod serving;
mod tools;
