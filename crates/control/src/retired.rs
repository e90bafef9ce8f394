//! Replaced registries that a connection may still read.
//!
//! Freeing one takes as long as making the change that replaced it did. So the last reference must
//! not be a worker's, nor, after a large change, the control thread's.

use std::sync::Arc;

use culvert_mesh::Registry;

/// Each with the size of the largest change since, which bounds what it alone keeps alive.
#[derive(Default)]
pub(crate) struct RetiredRegistries(Vec<(Arc<Registry>, usize)>);

impl RetiredRegistries {
    pub(crate) fn add(&mut self, registry: Arc<Registry>) {
        self.0.push((registry, 0));
    }

    pub(crate) fn note_change(&mut self, resources: usize) {
        for (_, size) in &mut self.0 {
            *size = resources.max(*size);
        }
    }

    /// Those that nobody reads any more, and the size of the largest change since any of them.
    pub(crate) fn take_unread(&mut self) -> (Vec<Arc<Registry>>, usize) {
        let unread = self
            .0
            .extract_if(.., |(old, _)| Arc::strong_count(old) == 1);
        let (unread, sizes): (_, Vec<_>) = unread.unzip();
        (unread, sizes.into_iter().max().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_that_outlasts_a_large_change_is_known_to_be_large() {
        let (mut retired, read) = (RetiredRegistries::default(), Arc::<Registry>::default());
        let change = |retired: &mut RetiredRegistries, old, resources| {
            retired.add(old);
            retired.note_change(resources);
            let (unread, size) = retired.take_unread();
            (unread.len(), size)
        };
        assert_eq!(change(&mut retired, read.clone(), 1), (0, 0));
        assert_eq!(change(&mut retired, Arc::default(), 9000), (1, 9000));
        assert_eq!(change(&mut retired, Arc::default(), 1), (1, 1));
        drop(read);
        assert_eq!(change(&mut retired, Arc::default(), 1), (2, 9000));
    }
}
