//! Objects by namespace and name, in a map that is cheap to copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The most that one namespace's objects of one kind may weigh. A policy is usually under 1 KiB.
pub(super) const MAX_NAMESPACE_BYTES: usize = 32 << 20;

/// The most that a collection may weigh. Beyond it, the heaviest namespace is evicted.
const MAX_BYTES: usize = 256 << 20;

/// What an object weighs beyond its text: its name, and its share of the maps.
const OVERHEAD: usize = 512;

/// What is kept of an object.
pub(super) trait Item: PartialEq + Send + Sync + 'static {
    /// The size of its text.
    fn bytes(&self) -> usize;
}

/// Copies share every namespace in which they do not differ.
#[derive(Debug)]
pub(super) struct Store<T> {
    namespaces: Arc<BTreeMap<Arc<str>, Arc<Namespace<T>>>>,
    /// The namespaces that went over a limit. Nothing of them is held.
    evicted: Arc<BTreeSet<Arc<str>>>,
    bytes: usize,
}

#[derive(Debug)]
struct Namespace<T> {
    objects: BTreeMap<Arc<str>, Arc<T>>,
    bytes: usize,
}

impl<T: Item> Store<T> {
    pub(super) fn get(&self, namespace: &str, name: &str) -> Option<&Arc<T>> {
        self.namespaces.get(namespace)?.objects.get(name)
    }

    /// A namespace's objects, in order of name.
    pub(super) fn within(&self, namespace: &str) -> impl Iterator<Item = (&str, &T)> + use<'_, T> {
        let held = self.namespaces.get(namespace).into_iter();
        held.flat_map(|held| held.objects.iter().map(|(name, item)| (&**name, &**item)))
    }

    /// Every object.
    pub(super) fn all(&self) -> impl Iterator<Item = &T> {
        (self.namespaces.values()).flat_map(|held| held.objects.values().map(Arc::as_ref))
    }

    /// Every object, with its namespace and name.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, &str, &T)> {
        let namespaces = self.namespaces.keys();
        namespaces.flat_map(|namespace| {
            self.within(namespace)
                .map(|(name, it)| (&**namespace, name, it))
        })
    }

    /// With the namespaces of `other` too, which must be different ones.
    pub(super) fn join(mut self, other: &Self) -> Self {
        let held = other
            .namespaces
            .iter()
            .map(|(name, it)| (name.clone(), it.clone()));
        Arc::make_mut(&mut self.namespaces).extend(held);
        Arc::make_mut(&mut self.evicted).extend(other.evicted.iter().cloned());
        self.bytes += other.bytes;
        self
    }

    pub(super) fn len(&self) -> usize {
        self.namespaces.values().map(|it| it.objects.len()).sum()
    }

    pub(super) fn evicted(&self) -> &BTreeSet<Arc<str>> {
        &self.evicted
    }

    /// `namespace/name` of each object that was added, changed or removed since `old` was copied.
    pub(super) fn changed_since(&self, old: &Self) -> BTreeSet<String> {
        let mut changed = BTreeSet::new();
        for (one, other) in [(self, old), (old, self)] {
            for (namespace, held) in &*one.namespaces {
                if (other.namespaces.get(namespace)).is_some_and(|it| Arc::ptr_eq(it, held)) {
                    continue;
                }
                let differs = |(name, item): &(&Arc<str>, &Arc<T>)| {
                    (other.get(namespace, name)).is_none_or(|it| !Arc::ptr_eq(it, item))
                };
                let names = held.objects.iter().filter(differs);
                changed.extend(names.map(|(name, _)| format!("{namespace}/{name}")));
            }
        }
        changed
    }

    /// Tells whether anything changed. An item that equals the one held is dropped.
    pub(super) fn insert(&mut self, namespace: &str, name: &str, item: Arc<T>) -> bool {
        if self.evicted.contains(namespace) || self.get(namespace, name) == Some(&item) {
            return false;
        }
        self.remove(namespace, name);
        let held = Arc::make_mut(&mut self.namespaces).entry(namespace.into());
        let held = Arc::make_mut(held.or_default());
        held.bytes += weight(&*item);
        self.bytes += weight(&*item);
        held.objects.insert(name.into(), item);
        if held.bytes > MAX_NAMESPACE_BYTES {
            self.evict(namespace.into());
        }
        while self.bytes > MAX_BYTES
            && let Some((heaviest, _)) = self.namespaces.iter().max_by_key(|(_, it)| it.bytes)
        {
            self.evict(heaviest.clone());
        }
        true
    }

    /// Tells whether the object was held.
    pub(super) fn remove(&mut self, namespace: &str, name: &str) -> bool {
        let Some(bytes) = self.get(namespace, name).map(|item| weight(&**item)) else {
            return false;
        };
        self.bytes -= bytes;
        let namespaces = Arc::make_mut(&mut self.namespaces);
        match namespaces.get_mut(namespace) {
            Some(held) if held.objects.len() > 1 => {
                let held = Arc::make_mut(held);
                held.objects.remove(name);
                held.bytes -= bytes;
            }
            _ => drop(namespaces.remove(namespace)),
        }
        true
    }

    fn evict(&mut self, namespace: Arc<str>) {
        let held = Arc::make_mut(&mut self.namespaces).remove(&namespace);
        self.bytes -= held.map_or(0, |held| held.bytes);
        Arc::make_mut(&mut self.evicted).insert(namespace);
    }
}

fn weight<T: Item>(item: &T) -> usize {
    item.bytes() + OVERHEAD
}

// Derived, these would ask the same of `T`.

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            namespaces: Arc::default(),
            evicted: Arc::default(),
            bytes: 0,
        }
    }
}

impl<T> Clone for Store<T> {
    fn clone(&self) -> Self {
        Self {
            namespaces: self.namespaces.clone(),
            evicted: self.evicted.clone(),
            bytes: self.bytes,
        }
    }
}

impl<T> Default for Namespace<T> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            bytes: 0,
        }
    }
}

impl<T> Clone for Namespace<T> {
    fn clone(&self) -> Self {
        Self {
            objects: self.objects.clone(),
            bytes: self.bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Item for usize {
        fn bytes(&self) -> usize {
            *self
        }
    }

    fn evicted(store: &Store<usize>) -> Vec<&str> {
        store.evicted().iter().map(|name| &**name).collect()
    }

    #[test]
    fn a_namespace_over_its_limit_is_evicted_alone() {
        let (mut store, large) = (Store::default(), MAX_NAMESPACE_BYTES / 2);
        store.insert("a", "one", large.into());
        store.insert("a", "one", (large + 1).into());
        store.insert("b", "one", large.into());
        assert!(store.remove("b", "one"));
        store.insert("b", "two", large.into());
        assert_eq!((store.len(), evicted(&store)), (2, vec![]));

        store.insert("a", "two", large.into());
        assert!(!store.insert("a", "small", 1.into()));
        assert_eq!((store.len(), evicted(&store)), (1, vec!["a"]));
        assert_eq!(store.bytes, large + OVERHEAD);
    }

    #[test]
    fn a_full_store_evicts_the_heaviest_namespace_and_not_the_latest() {
        let (mut store, full) = (Store::default(), MAX_NAMESPACE_BYTES - OVERHEAD);
        for index in 0..MAX_BYTES / MAX_NAMESPACE_BYTES {
            let bytes = full - usize::from(index != 3);
            store.insert(&format!("n{index}"), "one", bytes.into());
        }
        assert!(store.evicted().is_empty());
        store.insert("small", "one", 1.into());
        assert_eq!(evicted(&store), ["n3"]);
        assert!(store.get("small", "one").is_some());
    }

    #[test]
    fn a_copy_does_not_see_later_changes() {
        let mut store = Store::default();
        for (namespace, name) in [("a", "one"), ("a", "two"), ("a", "same"), ("b", "same")] {
            store.insert(namespace, name, 1.into());
        }
        let copy = store.clone();
        store.remove("a", "one");
        store.insert("a", "two", 2.into());
        store.insert("c", "new", 3.into());
        assert!(
            copy.within("a")
                .eq([("one", &1), ("same", &1), ("two", &1)])
        );
        assert!(store.within("a").eq([("same", &1), ("two", &2)]));
        assert_eq!(
            Vec::from_iter(store.changed_since(&copy)),
            ["a/one", "a/two", "c/new"]
        );
    }
}
