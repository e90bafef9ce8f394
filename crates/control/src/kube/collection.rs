//! The `list` and `watch` requests for one collection, and their answers.

use serde::Deserialize;

use super::KubeSource;
use super::client::{self, Error, Status};
use super::kind::{Kind, Object};
use crate::client::ResponseBody;

/// Where a collection is, and which of its objects are wanted.
pub(super) struct Collection {
    path: String,
    field_selector: Option<String>,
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
            path,
            field_selector: None,
        }
    }

    pub(super) fn with_field(self, field: &str, value: &str) -> Self {
        Self {
            field_selector: Some(format!("{field}={value}")),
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
        let selector = self.field_selector.iter().map(|it| ("fieldSelector", it));
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .extend_pairs(selector)
            .finish();
        let accept = match partial {
            Some(kind) => format!("{JSON};as={kind};g=meta.k8s.io;v=v1,{JSON}"),
            None => JSON.to_owned(),
        };
        client::get(source, &format!("{}?{query}", self.path), &accept).await
    }
}
