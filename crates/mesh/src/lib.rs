//! One immutable snapshot of workloads, services and policy, and routing over it.
