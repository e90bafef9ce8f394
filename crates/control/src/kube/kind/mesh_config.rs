//! The settings of Istio's MeshConfig that give policies their meaning.

use culvert_policy::ext_authz::Providers;
use culvert_policy::{Options, PathNormalization};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::{Item, Kind, Object, value_of};

/// A ConfigMap of istiod's, or why its `mesh` key cannot be read.
#[derive(Debug, PartialEq)]
pub(crate) struct ConfigMap(pub(crate) Result<MeshConfig, String>);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MeshConfig {
    #[serde(alias = "root_namespace")]
    root_namespace: Option<String>,
    #[serde(alias = "trust_domain_aliases")]
    trust_domain_aliases: Option<Vec<String>>,
    #[serde(alias = "path_normalization")]
    path_normalization: Option<ProxyPathNormalization>,
    #[serde(alias = "extension_providers", default, deserialize_with = "providers")]
    extension_providers: Providers,
}

fn providers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Providers, D::Error> {
    let mut providers = Providers::default();
    for entry in Option::<Vec<Value>>::deserialize(deserializer)?
        .iter()
        .flatten()
    {
        // Most are for tracing and logs. A fault is reported with any policy that names the entry.
        let _ = providers.add(entry);
    }
    Ok(providers)
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct ProxyPathNormalization {
    normalization: Option<NormalizationType>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum NormalizationType {
    Default,
    None,
    Base,
    MergeSlashes,
    DecodeAndMergeSlashes,
}

impl Kind for ConfigMap {
    const NAME: &str = "configmaps";

    fn keep(object: &Object, _revision: &str) -> Option<Self> {
        let text = value_of(&object.data, "mesh").unwrap_or_default();
        // As in istiod.
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        let parsed = serde_saphyr::from_str_with_options::<Option<MeshConfig>>(text, options);
        let parsed = parsed.map_err(|error| error.without_snippet().to_string());
        Some(Self(parsed.map(Option::unwrap_or_default)))
    }
}

impl MeshConfig {
    /// These settings with `later` applied over them, as istiod merges its ConfigMaps.
    pub(crate) fn merge(mut self, later: Self) -> Self {
        self.extension_providers.merge(&later.extension_providers);
        let aliases = [self.trust_domain_aliases, later.trust_domain_aliases];
        Self {
            root_namespace: later.root_namespace.or(self.root_namespace),
            trust_domain_aliases: Some(aliases.into_iter().flatten().flatten().collect()),
            path_normalization: later.path_normalization.or(self.path_normalization),
            extension_providers: self.extension_providers,
        }
    }

    pub(crate) fn root_namespace(&self) -> String {
        let given = self.root_namespace.clone().filter(|it| !it.is_empty());
        given.unwrap_or(Options::default().root_namespace)
    }

    /// The root namespace must be istiod's. The proxy's own settings may add aliases and
    /// providers, and clean paths further.
    pub(crate) fn apply(&self, options: &mut Options) {
        options.root_namespace = self.root_namespace();
        let aliases = self.trust_domain_aliases.iter().flatten();
        options.trust_domain_aliases.extend(aliases.cloned());
        (options.providers.get_or_insert_default()).merge(&self.extension_providers);
        let mode = (self.path_normalization.as_ref()).and_then(|it| it.normalization);
        options.path_normalization = match (mode, options.path_normalization) {
            (Some(NormalizationType::DecodeAndMergeSlashes), _) => {
                PathNormalization::DecodeAndMergeSlashes
            }
            (Some(NormalizationType::MergeSlashes), PathNormalization::Base) => {
                PathNormalization::MergeSlashes
            }
            (_, own) => own,
        };
    }
}

impl Item for ConfigMap {
    /// There is only one, and Kubernetes holds it to 1 MiB.
    fn bytes(&self) -> usize {
        0
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn whatever_istiod_reads_is_read() {
        for (mesh, root_namespace) in [
            ("", "istio-system"),
            ("rootNamespace:\ntrustDomainAliases:", "istio-system"),
            ("rootNamespace: a\nrootNamespace: b", "b"),
            ("defaultConfig: {a: 1, a: 2}\nrootNamespace: b", "b"),
        ] {
            let object = Object::deserialize(json!({"metadata": {}, "data": {"mesh": mesh}}));
            let read = ConfigMap::keep(&object.unwrap(), "default").unwrap();
            assert_eq!(read.0.unwrap().root_namespace(), root_namespace, "{mesh}");
        }
    }
}
