//! The policy engine through its public interface.

mod corpus;
mod equivalence;
mod files;
mod requests;
mod support;
mod tokens;
mod traps;
mod verdicts;
