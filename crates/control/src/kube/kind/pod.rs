//! The pods of one node.

use std::sync::Arc;

use super::{Item, Kind, Labels, Object, size_of_labels};

#[derive(Debug, PartialEq)]
pub(crate) struct Pod {
    /// Tells it from an earlier pod of the same name, such as a StatefulSet has.
    pub(crate) uid: String,
    pub(crate) labels: Arc<Labels>,
}

impl Kind for Pod {
    const NAME: &str = "pods";
    const IS_METADATA_ONLY: bool = true;

    fn keep(pod: &Object, _revision: &str) -> Option<Self> {
        Some(Self {
            uid: pod.metadata.uid.clone(),
            labels: Arc::new(pod.metadata.labels.clone().unwrap_or_default()),
        })
    }
}

impl Item for Pod {
    fn bytes(&self) -> usize {
        size_of_labels(&self.labels)
    }
}
