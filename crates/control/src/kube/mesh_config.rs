//! The MeshConfig in force.

use tracing::{info, warn};

use super::KubeSource;
use super::collection::Collection;
use super::kind::mesh_config::{ConfigMap, MeshConfig};
use super::reflector::{Mirror, Reflectors, Stores};

/// Keeps the last good MeshConfig, as istiod does, and logs what becomes of it.
pub(super) struct MeshConfigWatch {
    config_maps: Vec<Mirror<ConfigMap>>,
    seen: Option<Result<Option<MeshConfig>, String>>,
    /// `Some(None)` if the cluster has never had one, as under an external control plane.
    in_force: Option<Option<MeshConfig>>,
}

impl MeshConfigWatch {
    pub(super) fn start(reflectors: &mut Reflectors, source: &KubeSource) -> Self {
        let config_maps = source.mesh_config_maps().map(|name| {
            let path = format!("/api/v1/namespaces/{}/configmaps", source.istio_namespace);
            reflectors.add(Collection::at(path).with_field("metadata.name", &name))
        });
        Self {
            config_maps: config_maps.collect(),
            seen: None,
            in_force: None,
        }
    }

    /// The MeshConfig in force, and whether its watch is up to date. `None` until that is known.
    pub(super) fn latest(&mut self, source: &KubeSource) -> Option<(Option<MeshConfig>, bool)> {
        let config_maps = self.config_maps.iter().map(|it| it.borrow().clone());
        let config_maps = config_maps.collect::<Option<Vec<_>>>()?;
        let is_current = config_maps.iter().all(|it| it.is_current);
        Some((self.update(&config_maps, source)?, is_current))
    }

    fn update(
        &mut self,
        config_maps: &[Stores<ConfigMap>],
        source: &KubeSource,
    ) -> Option<Option<MeshConfig>> {
        let found = config_maps.iter().flat_map(|it| it.store.all());
        let found: Result<Vec<_>, _> = found.map(|it| it.0.clone()).collect();
        let found = found.map(|all| all.into_iter().reduce(MeshConfig::merge));
        if self.seen.replace(found.clone()).as_ref() == Some(&found) {
            return self.in_force.clone();
        }
        let namespace = &source.istio_namespace;
        let name = Vec::from_iter(source.mesh_config_maps()).join(",");
        match (found, &self.in_force) {
            (Ok(Some(mesh)), _) => {
                let root_namespace = mesh.root_namespace();
                info!(target: "kube", namespace, name, root_namespace, "read the MeshConfig");
                self.in_force = Some(Some(mesh));
            }
            (Ok(None), None | Some(None)) => {
                warn!(target: "kube", namespace, name, "no ConfigMap holds the MeshConfig, so the proxy's own settings apply; CULVERT_ISTIO_NAMESPACE and CULVERT_ISTIO_REVISION say where it is");
                self.in_force = Some(None);
            }
            (Ok(None), Some(_)) => {
                warn!(target: "kube", namespace, name, "the MeshConfig has been deleted; keeping the last good version");
            }
            (Err(error), Some(_)) => {
                warn!(target: "kube", namespace, name, error, "cannot read the MeshConfig; keeping the last good version");
            }
            (Err(error), None) => {
                warn!(target: "kube", namespace, name, error, "cannot read the MeshConfig; no caller is served until it is mended");
            }
        }
        self.in_force.clone()
    }
}
