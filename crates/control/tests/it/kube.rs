//! The Kubernetes watch, against a scripted API server.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use culvert_control::kube::{self, Cluster, KubeSource, PodPolicies};
use culvert_policy::{Options, PathNormalization, Resources};
use culvert_testkit::certs::TestCa;
use culvert_testkit::kube::{
    AUTHENTICATIONS, AUTHORIZATIONS, ApiServer, CONFIG_MAPS, PEERS, PODS, Request, SERVICES,
};
use culvert_yaml::File;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(60);

/// A cluster with the pod `shop/web`, labelled `app: web`, on the node `here`.
struct Scene {
    api: ApiServer,
    source: KubeSource,
    cluster: watch::Sender<Option<Arc<Cluster>>>,
    probes: watch::Sender<()>,
    _dir: TempDir,
}

impl Scene {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let api = ApiServer::start(TcpListener::bind("127.0.0.1:0").unwrap(), dir.path());
        api.apply(&pod("web", "here", "{app: web}"));
        let address = api.address().to_string().parse().unwrap();
        Self {
            source: KubeSource::new(address, dir.path(), "here".into()),
            api,
            cluster: watch::Sender::new(None),
            probes: watch::Sender::new(()),
            _dir: dir,
        }
    }

    fn follow(&self) {
        let (source, probes) = (self.source.clone(), self.probes.subscribe());
        tokio::spawn(kube::follow(source, probes, self.cluster.clone()));
    }

    async fn synced() -> Self {
        let scene = Self::new();
        scene.api.apply(&policy("shop", "first", "{}"));
        scene.follow();
        scene.replaces(&["shop/first"]).await;
        for collection in [PODS, AUTHORIZATIONS, AUTHENTICATIONS] {
            scene.asked(collection, 1, Request::is_watch).await;
        }
        scene
    }

    async fn until(&self, test: impl Fn(&Cluster) -> bool) -> Arc<Cluster> {
        let mut receiver = self.cluster.subscribe();
        let wait = receiver.wait_for(|cluster| cluster.as_deref().is_some_and(&test));
        let cluster = timeout(DEADLINE, wait).await.unwrap().unwrap().clone();
        cluster.unwrap()
    }

    /// Waits until exactly these AuthorizationPolicies select the pod.
    async fn replaces(&self, names: &[&str]) -> PodPolicies {
        let matches = |found: PodPolicies| found.replaces.iter().eq(names);
        let cluster = self.until(|cluster| web(cluster).is_some_and(matches));
        web(&*cluster.await).unwrap()
    }

    /// Waits for the `nth` request that passes `test`, counting from one.
    async fn asked(
        &self,
        collection: &str,
        nth: usize,
        test: impl Fn(&Request) -> bool,
    ) -> Request {
        let wait = async {
            loop {
                let requests = self.api.requests(collection).into_iter();
                match requests.filter(&test).nth(nth - 1) {
                    Some(request) => return request,
                    None => sleep(Duration::from_millis(5)).await,
                }
            }
        };
        timeout(DEADLINE, wait).await.unwrap()
    }

    fn lists(&self, collection: &str) -> Vec<Request> {
        let mut requests = self.api.requests(collection);
        requests.retain(|request| !request.is_watch());
        requests
    }
}

fn web(cluster: &Cluster) -> Option<PodPolicies> {
    let labels = cluster.labels("shop", "web", Some("uid-of-shop-web"))?;
    Some(cluster.select("shop", "istio-system", labels))
}

fn pod(name: &str, node: &str, labels: &str) -> String {
    format!(
        "{{kind: Pod, metadata: {{namespace: shop, name: {name}, labels: {labels}}}, spec: {{nodeName: {node}}}}}"
    )
}

/// More metadata may follow the name.
fn policy(namespace: &str, name: &str, spec: &str) -> String {
    format!(
        "{{kind: AuthorizationPolicy, metadata: {{namespace: {namespace}, name: {name}}}, spec: {spec}}}"
    )
}

fn parse(found: &PodPolicies) -> Result<Resources, culvert_yaml::Diagnostics> {
    let files: Vec<File> = found
        .documents
        .iter()
        .map(|file| (**file).clone())
        .collect();
    Resources::parse(&files, &Options::default())
}

fn document(found: &PodPolicies, index: usize) -> Value {
    serde_json::from_slice(&found.documents[index].bytes).unwrap()
}

#[tokio::test]
async fn a_label_that_is_magic_to_the_json_parser_does_not_stop_the_watch() {
    let scene = Scene::synced().await;
    for key in ["RawValue", "Number"] {
        let spec = format!("{{selector: {{matchLabels: {{'$serde_json::private::{key}': x}}}}}}");
        scene.api.apply(&policy("lab", &key.to_lowercase(), &spec));
    }
    scene.api.apply(&policy("shop", "second", "{}"));
    scene.replaces(&["shop/first", "shop/second"]).await;
}

#[tokio::test]
async fn a_pod_gets_the_resources_that_istio_would_apply_to_it() {
    let scene = Scene::new();
    let selector = |labels| format!("{{selector: {{matchLabels: {labels}}}}}");
    for yaml in [
        policy("istio-system", "mesh", "null"),
        policy("istio-system", "mesh-web", &selector("{app: web}")),
        policy("istio-system", "mesh-db", &selector("{app: db}")),
        policy("shop", "all", "{targetRefs: []}"),
        policy("shop", "web", &selector("{app: web}")),
        policy("shop", "web-v2", &selector("{app: web, version: v2}")),
        policy("shop", "ours, labels: {istio.io/rev: default}", "{}"),
        policy("shop", "theirs, labels: {istio.io/rev: canary}", "{}"),
        policy("shop", "one", "{targetRef: {kind: Service, name: web}}"),
        policy("shop", "many", "{targetRefs: [{kind: Service, name: web}]}"),
        policy("elsewhere", "all", "{}"),
        policy(
            "shop",
            "jwt",
            "{jwtRules: [{issuer: i, jwksUri: 'https://i.test'}]}",
        )
        .replace("AuthorizationPolicy", "RequestAuthentication"),
        pod("far", "there", "{app: web}"),
    ] {
        scene.api.apply(&yaml);
    }
    scene.follow();

    let cluster = scene.until(|_| true).await;
    let found = web(&cluster).unwrap();
    assert_eq!(
        Vec::from_iter(&found.replaces),
        [
            "istio-system/mesh",
            "istio-system/mesh-web",
            "shop/all",
            "shop/ours",
            "shop/web"
        ]
    );
    assert_eq!(found.documents[5].name, "RequestAuthentication/shop/jwt");
    assert_eq!(parse(&found).unwrap().len(), 6);
    assert_eq!(found.labels["app"], "web");
    assert_eq!(cluster.labels("shop", "far", None), None);
    assert_eq!(cluster.labels("shop", "web", Some("a-later-pod")), None);
    let in_root = cluster.select("shop", "shop", &found.labels);
    assert_eq!(in_root.documents.len(), 4);

    let list = &scene.lists(PODS)[0];
    assert!(list.headers["accept"].contains("as=PartialObjectMetadataList;"));
    let watch = scene.asked(PODS, 1, Request::is_watch).await;
    assert!(watch.headers["accept"].contains("as=PartialObjectMetadata;"));
    assert_eq!(watch.query["fieldSelector"], "spec.nodeName=here");
}

#[tokio::test]
async fn a_document_keeps_only_what_bears_on_verdicts() {
    let scene = Scene::new();
    let extras = "uid: u, labels: {team: a}, managedFields: [{manager: m}]";
    for (name, dry_run) in [("a", "'True'"), ("b", "''")] {
        let name = format!("{name}, {extras}, annotations: {{istio.io/dry-run: {dry_run}, x: z}}");
        scene
            .api
            .apply(&policy("shop", &name, "{action: DENY, rules: [{}]}"));
    }
    scene.follow();
    let found = scene.replaces(&["shop/a", "shop/b"]).await;
    assert_eq!(
        document(&found, 0),
        json!({
            "apiVersion": "security.istio.io/v1",
            "kind": "AuthorizationPolicy",
            "metadata": {
                "namespace": "shop",
                "name": "a",
                "creationTimestamp": "2024-05-01T12:00:00Z",
                "annotations": {"istio.io/dry-run": "true"},
            },
            "spec": {"action": "DENY", "rules": [{}]},
        })
    );
    assert_eq!(document(&found, 1)["metadata"].get("annotations"), None);
    parse(&found).unwrap();
}

#[tokio::test]
async fn an_unreadable_selector_reaches_the_parser() {
    let scene = Scene::synced().await;
    scene
        .api
        .apply(&policy("shop", "odd", "{selector: {matchLabels: [app]}}"));
    let found = scene.replaces(&["shop/first", "shop/odd"]).await;
    let error = parse(&found).unwrap_err().to_string();
    assert!(error.contains("AuthorizationPolicy/shop/odd"), "{error}");
}

#[tokio::test]
async fn changes_to_policies_and_labels_are_followed() {
    let scene = Scene::synced().await;
    let before = scene.replaces(&["shop/first"]).await;
    scene
        .api
        .apply(&policy("shop", "first, labels: {team: a}", "{}"));
    scene.api.apply(&policy(
        "shop",
        "v2",
        "{selector: {matchLabels: {version: v2}}}",
    ));
    scene.api.apply(&pod("web", "here", "{version: v2}"));
    let after = scene.replaces(&["shop/first", "shop/v2"]).await;
    assert!(Arc::ptr_eq(&before.documents[0], &after.documents[0]));

    scene.api.apply(&policy(
        "shop",
        "v2",
        "{targetRefs: [{kind: Service, name: web}]}",
    ));
    scene.replaces(&["shop/first"]).await;
    scene.api.delete(AUTHORIZATIONS, "shop/first");
    scene.replaces(&[]).await;
    scene.api.delete(PODS, "shop/web");
    scene.until(|cluster| web(cluster).is_none()).await;
    assert_eq!(scene.lists(AUTHORIZATIONS).len(), 1);
}

#[tokio::test]
async fn nothing_is_published_until_every_page_of_every_list_is_in() {
    for (collection, status) in [
        (PODS, 403),
        (CONFIG_MAPS, 403),
        (AUTHENTICATIONS, 404),
        (AUTHORIZATIONS, 410),
    ] {
        let scene = Scene::new();
        for name in ["a", "b", "c"] {
            scene.api.apply(&policy("shop", name, "{}"));
        }
        scene.api.refuse(move |request| {
            let is_hit = status != 410 || request.query.contains_key("continue");
            (request.collection == collection && is_hit).then_some(status)
        });
        scene.follow();
        scene
            .asked(collection, 3, |request| request.status == status)
            .await;
        assert!(scene.cluster.borrow().is_none());

        scene.api.relent();
        scene.replaces(&["shop/a", "shop/b", "shop/c"]).await;
    }
}

#[tokio::test]
async fn a_watch_resumes_from_its_bookmark_with_the_new_token() {
    let scene = Scene::synced().await;
    let version = scene.api.bookmark(AUTHORIZATIONS);
    scene.api.rotate_token("second-token");
    scene.api.end_watches();
    let watch = scene.asked(AUTHORIZATIONS, 2, Request::is_watch).await;
    assert_eq!(watch.query["resourceVersion"], version);
    assert_eq!(watch.headers["authorization"], "Bearer second-token");
    assert_eq!(scene.lists(AUTHORIZATIONS).len(), 1);
}

#[tokio::test]
async fn a_lost_watch_keeps_its_value_and_then_finds_what_it_missed() {
    let scene = Scene::synced().await;
    scene.api.apply(&policy("shop", "gone", "{}"));
    let before = scene.replaces(&["shop/first", "shop/gone"]).await;
    scene.api.refuse(|_| Some(503));
    scene.api.end_watches();
    scene
        .asked(AUTHORIZATIONS, 1, |request| request.status == 503)
        .await;
    scene.api.delete(AUTHORIZATIONS, "shop/gone");
    scene.api.apply(&policy("shop", "new", "{}"));
    scene.api.compact();
    let stale = scene.until(|cluster| !cluster.is_current()).await;
    assert_eq!(web(&stale).unwrap(), before);

    scene.api.relent();
    let after = scene.replaces(&["shop/first", "shop/new"]).await;
    assert!(Arc::ptr_eq(&before.documents[0], &after.documents[0]));
    scene.until(Cluster::is_current).await;
    let pod_lists = scene.asked(PODS, 2, |request| !request.is_watch()).await;
    assert_eq!(pod_lists.query.get("resourceVersion"), None);
}

#[tokio::test]
async fn an_event_that_cannot_be_used_is_not_skipped_but_leads_to_a_list() {
    for text in [
        "{\"type\": \"ADDED\"}\n".to_owned(),
        "<html>\n".to_owned(),
        " ".repeat(9 << 20),
    ] {
        let scene = Scene::synced().await;
        scene.api.send(AUTHORIZATIONS, text);
        scene.api.apply(&policy("shop", "next", "{}"));
        scene.replaces(&["shop/first", "shop/next"]).await;
        assert_eq!(scene.lists(AUTHORIZATIONS).len(), 2);
    }
}

#[tokio::test]
async fn a_watch_that_overruns_in_silence_is_replaced() {
    let mut scene = Scene::new();
    scene.source.watch_time = Duration::ZERO;
    scene.source.patience = Duration::from_secs(2);
    scene.follow();
    let watch = scene.asked(PODS, 2, Request::is_watch).await;
    assert_eq!(watch.query["timeoutSeconds"], "1");
}

#[tokio::test]
async fn the_token_goes_only_to_a_server_that_the_ca_file_vouches_for() {
    let scene = Scene::synced().await;
    let root = std::fs::read(&scene.source.ca_file).unwrap();
    std::fs::write(&scene.source.ca_file, TestCa::new().root_pem()).unwrap();
    // Long enough that the end of the watch is not itself a failure.
    sleep(Duration::from_millis(1500)).await;
    let asked = scene.api.requests(PODS).len();
    scene.api.end_watches();
    scene.until(|cluster| !cluster.is_current()).await;
    sleep(Duration::from_millis(300)).await;
    assert_eq!(scene.api.requests(PODS).len(), asked);

    std::fs::write(&scene.source.ca_file, root).unwrap();
    scene.until(Cluster::is_current).await;
}

#[tokio::test]
async fn a_probe_finds_what_a_silent_connection_has_missed() {
    let scene = Scene::synced().await;
    scene.api.stall_watches();
    scene.api.apply(&policy("shop", "second", "{}"));
    scene.probes.send_replace(());
    scene.replaces(&["shop/first", "shop/second"]).await;
    assert_eq!(scene.lists(AUTHORIZATIONS).len(), 1);
}

#[tokio::test]
async fn services_and_peer_authentications_can_be_done_without() {
    let scene = Scene::new();
    let is_optional = |request: &Request| [SERVICES, PEERS].contains(&&*request.collection);
    scene.api.refuse(move |it| is_optional(it).then_some(403));
    scene.follow();
    scene.until(Cluster::is_current).await;
}

#[tokio::test]
async fn the_mesh_config_is_the_revisions_over_the_shared_one_and_keeps_its_last_good_version() {
    let mut scene = Scene::new();
    scene.source.revision = "canary".into();
    scene.source.istio_namespace = "mesh".into();
    scene.source.shared_mesh_config = Some("shared".into());
    let apply = |namespace: &str, name: &str, mesh: &str| {
        let metadata = json!({"namespace": namespace, "name": name});
        let object = json!({"kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh}});
        scene.api.apply_json(object);
    };
    let options = |cluster: &Cluster| {
        let mut options = Options::default();
        cluster.configure(&mut options);
        options
    };
    apply("mesh", "istio", "rootNamespace: other-revision");
    apply("shop", "istio-canary", "rootNamespace: a-tenants");
    apply(
        "mesh",
        "shared",
        "{rootNamespace: old, trustDomainAliases: [a], pathNormalization: {normalization: MERGE_SLASHES}}",
    );
    apply(
        "mesh",
        "istio-canary",
        "{rootNamespace: root, trustDomainAliases: [b], accessLogFile: ''}",
    );
    scene.follow();
    let expected = Options {
        root_namespace: "root".into(),
        trust_domain_aliases: vec!["a".into(), "b".into()],
        path_normalization: PathNormalization::MergeSlashes,
        providers: Some(Default::default()),
        ..Options::default()
    };
    assert_eq!(options(&*scene.until(|_| true).await), expected);

    // The shared one's event follows on another watch, so look at every version until it is in.
    apply(
        "mesh",
        "istio-canary",
        "pathNormalization: {normalization: SOMETIMES}",
    );
    apply("mesh", "shared", "{trustDomainAliases: [c]}");
    apply(
        "mesh",
        "istio-canary",
        "{rootNamespace: root, trustDomainAliases: [d]}",
    );
    let is_in = |cluster: &Cluster| {
        assert_eq!(options(cluster).root_namespace, "root");
        options(cluster).trust_domain_aliases == ["c", "d"]
    };
    scene.until(is_in).await;
}
