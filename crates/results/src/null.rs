//! Serde helpers for the `null` that Go writes in place of an empty list or map.

use serde::{Deserialize, Deserializer};

/// Go writes an unset map, slice or pointer as null.
pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A list that is null when it is empty.
pub(crate) mod null_if_empty {
    use serde::{Serialize, Serializer};

    pub(crate) use super::null_as_default as deserialize;

    pub(crate) fn serialize<S: Serializer, T: Serialize>(
        list: &[T],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (!list.is_empty()).then_some(list).serialize(serializer)
    }
}
