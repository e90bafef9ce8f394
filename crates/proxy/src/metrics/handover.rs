//! What came of the units that were offered to another process, or by one.

use prometheus::{IntCounterVec, Opts, Registry};

/// It has no series until there has been a hand-over.
pub(crate) struct HandoverMetrics(IntCounterVec);

impl HandoverMetrics {
    pub(crate) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let opts = Opts::new(
            "culvert_handover_units_total",
            "Tunnels and plaintext connections that were offered in a hand-over.",
        );
        let units = IntCounterVec::new(opts, &["role", "result"])?;
        registry.register(Box::new(units.clone()))?;
        Ok(Self(units))
    }

    /// Counts an offer of `units`, of which some were `refused`. The others moved, or were withdrawn.
    pub(crate) fn count(&self, role: &str, units: usize, refused: usize, is_committed: bool) {
        let rest = if is_committed { "moved" } else { "withdrawn" };
        for (result, count) in [("refused", refused), (rest, units - refused)] {
            (self.0.with_label_values(&[role, result])).inc_by(count as u64);
        }
    }
}
