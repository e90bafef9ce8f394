//! A scripted Kubernetes API server for a [`Cluster`], from which node proxies read HTTP rules.

use std::net::TcpListener;
use std::ops::Deref;

use culvert_testkit::kube::ApiServer;
use tempfile::TempDir;

use super::cluster::{Cluster, NodeProcess};

pub(crate) struct Kube {
    server: ApiServer,
    account: TempDir,
}

impl Kube {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let (gateway, account) = (&cluster.lan.gateway, tempfile::tempdir().unwrap());
        let listener = gateway.enter(|| TcpListener::bind((gateway.ipv4(), 0)));
        Self {
            server: ApiServer::start(listener.unwrap(), account.path()),
            account,
        }
    }

    /// Creates or replaces a pod of the node that [`Self::launch`] makes for `host`.
    pub(crate) fn label(&self, host: u8, namespace: &str, name: &str, labels: &str) {
        self.apply(&format!(
            "{{kind: Pod, metadata: {{namespace: {namespace}, name: {name}, labels: {labels}}}, \
             spec: {{nodeName: node-{host}}}}}"
        ));
    }

    /// [Launches](Cluster::launch) a node proxy that watches this server.
    pub(crate) fn launch(
        &self,
        cluster: &Cluster,
        host: u8,
        variables: &[(&str, &str)],
    ) -> NodeProcess {
        let own = self.variables();
        let own = own.each_ref().map(|(name, value)| (*name, value.as_str()));
        cluster.launch(host, &[&own, variables].concat())
    }

    /// What makes a proxy watch this server, apart from `NODE_NAME`.
    pub(crate) fn variables(&self) -> [(&'static str, String); 4] {
        let account = self.account.path().display();
        [
            ("CULVERT_L7_POLICY", "true".into()),
            ("CULVERT_KUBE_ACCOUNT_DIR", account.to_string()),
            ("KUBERNETES_SERVICE_HOST", self.address().ip().to_string()),
            ("KUBERNETES_SERVICE_PORT", self.address().port().to_string()),
        ]
    }
}

impl Deref for Kube {
    type Target = ApiServer;

    fn deref(&self) -> &ApiServer {
        &self.server
    }
}
