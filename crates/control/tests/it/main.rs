//! Real files and mock servers on loopback, through to the snapshots that come out.

mod ca_service;
mod inbound;
mod issuer;
mod istiod;
mod jwks;
mod kube;
mod outbound;
mod reload;
mod xds;

use std::sync::Arc;

use culvert_control::{
    CertificateSource, Control, LoadError, LocalYaml, MeshSource, PolicySource, Sources,
    WorkloadInfo,
};
use culvert_mesh::{InboundPorts, Snapshot, View};
use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

const LOCAL: &str = "cluster.local/ns/shop/sa/web";

/// A folder with certificates for [`LOCAL`], and `policies` that say there are none.
struct Fixture {
    dir: TempDir,
    ca: TestCa,
    sources: Sources,
}

impl Fixture {
    fn new() -> Self {
        let (dir, ca) = (tempfile::tempdir().unwrap(), TestCa::new());
        ca.write_dir(LOCAL, dir.path().join("certs"));
        std::fs::create_dir(dir.path().join("policies")).unwrap();
        std::fs::write(dir.path().join("policies/none.yaml"), "# no policies").unwrap();
        let sources = Sources {
            waypoint: None,
            revocations: None,
            certificates: CertificateSource::Folder(dir.path().join("certs")),
            workload: None,
            node: None,
            egress: Arc::default(),
            mesh: MeshSource::Standalone {
                name: None,
                namespace: None,
            },
            inbound_ports: InboundPorts::All {
                admin: "127.0.0.1:15000".parse().ok(),
                status_ports: vec![15020],
            },
            policy: PolicySource {
                path: Some(dir.path().join("policies")),
                ..PolicySource::default()
            },
        };
        Self { dir, ca, sources }
    }

    fn with_mesh(mut self, yaml: LocalYaml) -> Self {
        let info = WorkloadInfo {
            namespace: "shop".into(),
            name: "web".into(),
            service_account: "web".into(),
        };
        self.sources.mesh = MeshSource::Local(yaml);
        self.sources.workload = Some(info);
        self
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.dir.path().join(name), text).unwrap();
    }

    fn view(&self) -> View {
        self.load().unwrap().receivers().unwrap().view()
    }

    fn load(&self) -> Result<Control, LoadError> {
        Control::load(self.sources.clone())
    }
}

fn snapshot(control: &Control) -> Arc<Snapshot> {
    control.receivers().unwrap().snapshot.borrow().clone()
}

/// The mesh of `mesh.yaml`, as its workload `web` sees it.
fn mesh() -> View {
    let yaml = LocalYaml::Inline(include_str!("mesh.yaml").into());
    Fixture::new().with_mesh(yaml).view()
}
