//! Objects by namespace and name, in a map that is cheap to copy.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The most that one collection may weigh. A policy is usually under 1 KiB.
const MAX_BYTES: usize = 256 << 20;

/// What an object weighs beyond its text: its name, and its share of the maps.
const OVERHEAD: usize = 512;

/// What is kept of an object.
pub(super) trait Item: PartialEq + Send + Sync + 'static {
    /// The size of its text.
    fn bytes(&self) -> usize;
}

#[derive(Debug, thiserror::Error)]
#[error("the objects take more than {} MiB together", MAX_BYTES >> 20)]
pub(super) struct Full;

type Namespace<T> = BTreeMap<Arc<str>, Arc<T>>;

/// Copies share every namespace in which they do not differ.
#[derive(Debug)]
pub(super) struct Store<T> {
    namespaces: Arc<BTreeMap<Arc<str>, Arc<Namespace<T>>>>,
    bytes: usize,
}

impl<T: Item> Store<T> {
    pub(super) fn get(&self, namespace: &str, name: &str) -> Option<&T> {
        self.shared(namespace, name).map(Arc::as_ref)
    }

    pub(super) fn shared(&self, namespace: &str, name: &str) -> Option<&Arc<T>> {
        self.namespaces.get(namespace)?.get(name)
    }

    /// A namespace's objects, in order of name.
    pub(super) fn within(&self, namespace: &str) -> impl Iterator<Item = (&str, &T)> {
        let objects = self.namespaces.get(namespace).into_iter();
        objects.flat_map(|objects| objects.iter().map(|(name, item)| (&**name, &**item)))
    }

    /// Every object.
    pub(super) fn all(&self) -> impl Iterator<Item = &T> {
        self.namespaces
            .values()
            .flat_map(|objects| objects.values().map(Arc::as_ref))
    }

    pub(super) fn len(&self) -> usize {
        self.namespaces.values().map(|objects| objects.len()).sum()
    }

    /// Tells whether anything changed. An item that equals the one held is dropped.
    pub(super) fn insert(
        &mut self,
        namespace: &str,
        name: &str,
        item: Arc<T>,
    ) -> Result<bool, Full> {
        let old = self.get(namespace, name);
        if old == Some(&item) {
            return Ok(false);
        }
        let bytes = self.bytes - old.map_or(0, weight) + weight(&*item);
        if bytes > MAX_BYTES {
            return Err(Full);
        }
        self.bytes = bytes;
        let objects = Arc::make_mut(&mut self.namespaces).entry(namespace.into());
        Arc::make_mut(objects.or_default()).insert(name.into(), item);
        Ok(true)
    }

    /// Tells whether the object was held.
    pub(super) fn remove(&mut self, namespace: &str, name: &str) -> bool {
        let Some(bytes) = self.get(namespace, name).map(weight) else {
            return false;
        };
        self.bytes -= bytes;
        let namespaces = Arc::make_mut(&mut self.namespaces);
        match namespaces.get_mut(namespace) {
            Some(objects) if objects.len() > 1 => drop(Arc::make_mut(objects).remove(name)),
            _ => drop(namespaces.remove(namespace)),
        }
        true
    }
}

fn weight<T: Item>(item: &T) -> usize {
    item.bytes() + OVERHEAD
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            namespaces: Arc::default(),
            bytes: 0,
        }
    }
}

impl<T> Clone for Store<T> {
    fn clone(&self) -> Self {
        Self {
            namespaces: self.namespaces.clone(),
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

    #[test]
    fn the_bound_counts_what_is_held_now() {
        let (mut store, large) = (Store::default(), MAX_BYTES / 2);
        store.insert("a", "one", large.into()).unwrap();
        store.insert("a", "one", (large + 1).into()).unwrap();
        store.insert("b", "two", large.into()).unwrap_err();
        assert_eq!(store.len(), 1);

        assert!(store.remove("a", "one"));
        assert!(store.namespaces.is_empty());
        store.insert("b", "two", large.into()).unwrap();
    }

    #[test]
    fn a_copy_does_not_see_later_changes() {
        let mut store = Store::default();
        store.insert("a", "one", 1.into()).unwrap();
        store.insert("a", "two", 2.into()).unwrap();
        let copy = store.clone();
        store.remove("a", "one");
        store.insert("a", "two", 3.into()).unwrap();
        assert!(copy.within("a").eq([("one", &1), ("two", &2)]));
        assert!(store.within("a").eq([("two", &3)]));
    }
}
