//! meshbench as its users run it, with the real culvert and loadgen.

mod cleanup;
mod files;
mod mistakes;
mod quick;
#[path = "../support/mod.rs"]
mod support;
