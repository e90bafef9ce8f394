//! meshbench as its users run it, with the real culvert and loadgen.

mod cleanup;
mod cluster;
mod files;
mod quick;
mod samples;
#[path = "../support/mod.rs"]
mod support;
mod usage_errors;
