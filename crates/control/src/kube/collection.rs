//! The `list` and `watch` requests for one collection, and their answers.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;

use super::KubeSource;
use super::client::{self, Error, Status};
use super::kind::{Kind, Object};
use crate::client::ResponseBody;

/// Where a collection is, and which of its objects are wanted.
pub(super) struct Collection {
    /// Its path in each version of its API, the newest first.
    paths: Vec<String>,
    /// The one that is tried next.
    current: AtomicUsize,
    /// The kind of selector, and its text.
    selector: Option<(&'static str, String)>,
    /// Its name in logs, if not its kind's.
    pub(super) name: Option<String>,
    /// Whether it counts as empty while its CRD is not installed.
    pub(super) is_optional: bool,
}

#[derive(Deserialize)]
pub(super) struct Page {
    pub(super) metadata: PageMetadata,
    /// `null` is an empty list, but an answer without the field is not a list at all.
    #[serde(deserialize_with = "Option::deserialize")]
    pub(super) items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PageMetadata {
    pub(super) resource_version: String,
    #[serde(default, rename = "continue")]
    pub(super) next: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
pub(super) enum Event {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    Bookmark(Object),
    Error(Status),
}

impl Collection {
    pub(super) fn at(path: String) -> Self {
        Self {
            paths: vec![path],
            current: AtomicUsize::new(0),
            selector: None,
            name: None,
            is_optional: false,
        }
    }

    /// A custom resource that a cluster may have in any of these `versions`, or not at all.
    pub(super) fn optional(
        (plural, group): (&str, &str),
        versions: &[&str],
        namespace: Option<&str>,
    ) -> Self {
        let scope = namespace.map_or(String::new(), |it| format!("namespaces/{it}/"));
        let path = |version| format!("/apis/{group}/{version}/{scope}{plural}");
        Self {
            paths: versions.iter().map(path).collect(),
            name: Some(format!("{plural}.{group}")),
            is_optional: true,
            ..Self::at(String::new())
        }
    }

    /// Only the objects that have this label.
    pub(super) fn with_label(self, label: &str) -> Self {
        Self {
            selector: Some(("labelSelector", label.to_owned())),
            ..self
        }
    }

    /// Goes on to its next version. False if all have been tried, and the first is next again.
    pub(super) fn try_next_version(&self) -> bool {
        let next = (self.current.load(Relaxed) + 1) % self.paths.len();
        self.current.store(next, Relaxed);
        next > 0
    }

    pub(super) fn with_field(self, field: &str, value: &str) -> Self {
        Self {
            selector: Some(("fieldSelector", format!("{field}={value}"))),
            ..self
        }
    }

    /// Asks for a [`Page`].
    pub(super) async fn list<K: Kind>(
        &self,
        source: &KubeSource,
        query: &[(&str, &str)],
    ) -> Result<ResponseBody, Error> {
        let partial = K::IS_METADATA_ONLY.then_some("PartialObjectMetadataList");
        self.get(source, query, partial).await
    }

    /// Asks for the [`Event`]s that follow `version`, for this many seconds.
    pub(super) async fn watch<K: Kind>(
        &self,
        source: &KubeSource,
        version: &str,
        seconds: u64,
    ) -> Result<ResponseBody, Error> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let partial = K::IS_METADATA_ONLY.then_some("PartialObjectMetadata");
        self.get(source, &query, partial).await
    }

    /// `partial` is the type to ask for in place of whole objects.
    async fn get(
        &self,
        source: &KubeSource,
        query: &[(&str, &str)],
        partial: Option<&str>,
    ) -> Result<ResponseBody, Error> {
        const JSON: &str = "application/json";
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .extend_pairs(&self.selector)
            .finish();
        let accept = match partial {
            Some(kind) => format!("{JSON};as={kind};g=meta.k8s.io;v=v1,{JSON}"),
            None => JSON.to_owned(),
        };
        let path = &self.paths[self.current.load(Relaxed)];
        client::get(source, &format!("{path}?{query}"), &accept).await
    }
}
