//! meshbench as its users run it, with the real culvert and loadgen.

mod cleanup;
mod cluster;
mod files;
mod quick;
mod samples;
mod supplied;
#[path = "../support/mod.rs"]
mod support;
mod usage_errors;
