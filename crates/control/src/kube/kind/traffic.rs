//! Routes, and the other resources that say what a waypoint does with requests.

use std::sync::Arc;

use culvert_routes::{Metadata, Resource, SAFE_TO_SKIP};

use super::{Kind, Object};
use crate::kube::store::Item;

#[derive(Debug, PartialEq)]
pub(crate) struct Traffic {
    pub(crate) resource: Arc<Resource>,
    bytes: usize,
}

impl Kind for Traffic {
    const NAME: &str = "routes";

    /// Only what bears on traffic, so that a new status compiles nothing again.
    fn keep(object: &Object, revision: &str) -> Option<Self> {
        let metadata = &object.metadata;
        let annotation =
            (metadata.annotations.iter()).find_map(|it| it.get_key_value(SAFE_TO_SKIP));
        (metadata.is_in(revision, &object.kind)).then(|| Self {
            bytes: object.spec.to_string().len(),
            resource: Arc::new(Resource {
                api_version: object.api_version.clone(),
                kind: object.kind.clone(),
                metadata: Metadata {
                    name: metadata.name.clone(),
                    namespace: metadata.namespace.clone(),
                    uid: metadata.uid.clone(),
                    creation_timestamp: (metadata.creation_timestamp.iter())
                        .find_map(|it| it.parse().ok()),
                    annotations: annotation
                        .map(|(key, value)| [(key.clone(), value.clone())].into()),
                },
                spec: object.spec.clone(),
            }),
        })
    }
}

impl Item for Traffic {
    fn bytes(&self) -> usize {
        self.bytes
    }
}
