//! Files and certificate sources, turned into snapshots.
