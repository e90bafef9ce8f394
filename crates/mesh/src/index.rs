//! Persistent maps: a copy is free, and a change copies only the path to its key.

use std::borrow::Borrow;
use std::hash::Hash;

use rpds::HashTrieMapSync;
use smallvec::SmallVec;

/// The values under each key, oldest first. Most keys have one.
#[derive(Clone)]
pub(crate) struct Index<K: Eq + Hash, V>(HashTrieMapSync<K, SmallVec<[V; 1]>>);

impl<K: Clone + Eq + Hash, V: Clone> Index<K, V> {
    pub(crate) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> &[V]
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(&[], |values| values)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.0.values().flatten()
    }

    pub(crate) fn add(&mut self, key: &K, value: V) {
        match self.0.get_mut(key) {
            Some(values) => values.push(value),
            None => self.0.insert_mut(key.clone(), [value].into()),
        }
    }

    pub(crate) fn remove(&mut self, key: &K, is_it: impl Fn(&V) -> bool) {
        let Some(values) = self.0.get_mut(key) else {
            return;
        };
        values.retain(|value| !is_it(value));
        if values.is_empty() {
            self.0.remove_mut(key);
        }
    }
}

impl<K: Eq + Hash, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashTrieMapSync::new_sync())
    }
}

/// A set in which a key stays until it has been removed as often as it was added.
#[derive(Clone)]
pub(crate) struct Multiset<K: Eq + Hash>(HashTrieMapSync<K, usize>);

impl<K: Clone + Eq + Hash> Multiset<K> {
    pub(crate) fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        // Even an empty map's iterator allocates.
        let keys = (!self.0.is_empty()).then(|| self.0.keys());
        keys.into_iter().flatten()
    }

    pub(crate) fn add(&mut self, key: &K) {
        match self.0.get_mut(key) {
            Some(count) => *count += 1,
            None => self.0.insert_mut(key.clone(), 1),
        }
    }

    pub(crate) fn remove(&mut self, key: &K) {
        match self.0.get_mut(key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove_mut(key)),
        }
    }
}

impl<K: Eq + Hash> Default for Multiset<K> {
    fn default() -> Self {
        Self(HashTrieMapSync::new_sync())
    }
}
