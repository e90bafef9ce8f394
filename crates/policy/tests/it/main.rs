//! The policy engine through its public interface.

mod corpus;
