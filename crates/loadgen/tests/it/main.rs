//! Tests of the `loadgen` binary.

#[path = "../harness/mod.rs"]
mod harness;
mod serving;
mod tools;
