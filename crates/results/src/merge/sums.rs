//! Adding up counts from files, which may claim any number.

use std::collections::BTreeMap;

pub(super) fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

pub(super) fn sum_counts<'a>(
    maps: impl Iterator<Item = &'a BTreeMap<String, u64>>,
) -> BTreeMap<String, u64> {
    let mut total = BTreeMap::<String, u64>::new();
    for (key, count) in maps.flatten() {
        let entry = total.entry(key.clone()).or_default();
        *entry = entry.saturating_add(*count);
    }
    total
}
