//! An HBONE mTLS proxy that enforces Istio's security policies.

fn main() {}
