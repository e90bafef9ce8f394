//! Black-box tests of the `culvert` binary, on loopback and without root.

#[path = "../harness/mod.rs"]
mod harness;
