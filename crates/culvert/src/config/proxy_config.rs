//! Istio's ProxyConfig, from the mesh's file and from `PROXY_CONFIG`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use culvert_yaml::File;
use serde::Deserialize;

use super::Env;

/// Where Istio mounts the MeshConfig.
const MESH_FILE: &str = "etc/istio/config/mesh";

/// The fields that ztunnel reads. The rest are Envoy's.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ProxyConfig {
    pub(super) discovery_address: Option<String>,
    pub(super) proxy_admin_port: Option<u16>,
    pub(super) stats_port: Option<u16>,
    /// 0 is one worker for each core.
    pub(super) concurrency: Option<u16>,
    proxy_metadata: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MeshConfig {
    default_config: Option<ProxyConfig>,
}

impl ProxyConfig {
    /// The variable overrides the file. What is in `proxyMetadata` becomes the default of the
    /// `ISTIO_META_` variable of that name.
    pub(super) fn read(env: &mut Env) -> Result<Self> {
        let path = Path::new(MESH_FILE);
        let file = path.is_file().then(|| File::read(path)).transpose()?;
        let mesh = file
            .filter(|it| !it.is_blank())
            .map(|it| it.parse_yaml::<MeshConfig>());
        let mut mesh = (mesh.transpose()?.and_then(|it| it.default_config)).unwrap_or_default();
        let text = env
            .raw("PROXY_CONFIG")?
            .map(|text| File::new("PROXY_CONFIG", text));
        let own = text
            .filter(|it| !it.is_blank())
            .map(|it| it.parse_yaml::<Self>());
        let mut own = own.transpose()?.unwrap_or_default();

        let metadata = [own.proxy_metadata.take(), mesh.proxy_metadata.take()];
        for (key, value) in metadata.into_iter().flatten().flatten() {
            let key = key.strip_prefix("ISTIO_META_").unwrap_or(&key);
            env.set_default(&format!("ISTIO_META_{key}"), &value);
        }
        Ok(Self {
            discovery_address: own.discovery_address.or(mesh.discovery_address),
            proxy_admin_port: own.proxy_admin_port.or(mesh.proxy_admin_port),
            stats_port: own.stats_port.or(mesh.stats_port),
            concurrency: own.concurrency.or(mesh.concurrency),
            proxy_metadata: None,
        })
    }
}
