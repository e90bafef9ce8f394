//! The labels and names that mark meshbench's own objects.

pub(super) const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub(super) const RUN: &str = "meshbench-run";

pub(super) const LABELS: [&str; 2] = [MANAGED_BY, RUN];

pub(super) const PULL_SECRET: &str = "pull";
