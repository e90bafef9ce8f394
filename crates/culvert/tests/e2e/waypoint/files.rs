//! The example of a waypoint that runs from files, and slips in them.

use std::fs;
use std::process::Command;

use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::Lan;
use tempfile::TempDir;

use crate::harness::proxy::Proxy;

const EXAMPLE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../deploy/examples/waypoint"
);

struct Folder {
    dir: TempDir,
    resources: String,
}

impl Folder {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        for file in fs::read_dir(EXAMPLE).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
        }
        TestCa::new().write_dir(
            "cluster.local/ns/shop/sa/waypoint",
            dir.path().join("certs"),
        );
        let resources = fs::read_to_string(dir.path().join("resources.yaml")).unwrap();
        Self { dir, resources }
    }

    fn edit(&self, from: &str, to: &str) {
        assert!(self.resources.contains(from), "{from}");
        let text = self.resources.replacen(from, to, 1);
        fs::write(self.dir.path().join("resources.yaml"), text).unwrap();
    }

    fn proxy(&self) -> Command {
        let mut command = Proxy::command();
        command.args(["waypoint", "--config", "waypoint.yaml"]);
        command.current_dir(&self.dir).envs([
            ("PROXY_MODE", "dedicated"),
            ("PROXY_WORKLOAD_INFO", "shop/waypoint/waypoint"),
            ("LOCAL_XDS_PATH", "mesh.yaml"),
        ]);
        command
    }

    fn validate(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
        command.args("policy validate --strict --config waypoint.yaml".split(' '));
        command.current_dir(&self.dir);
        command
    }
}

#[test]
fn a_name_that_leads_nowhere_is_logged_at_a_reload_and_at_the_start() {
    let (lan, folder) = (Lan::new().unwrap(), Folder::new());
    let pod = lan.join(1).unwrap();
    assert!(folder.validate().output().unwrap().status.success());
    let proxy = pod.enter(|| Proxy::start(&mut folder.proxy()));
    assert_eq!(proxy.logged(&[r#""level":"warn""#]), [""; 0]);
    let slips = [
        (
            "name: cart, port",
            "name: crat, port",
            "its parent Service shop/crat is not a service",
        ),
        (
            "name: cart, port: 80",
            "name: cart, port: 8080",
            "has no port 8080",
        ),
        (
            r#"group: "", kind: Service, "#,
            "",
            "its parent Gateway shop/cart is not",
        ),
        (
            "namespace: shop",
            "namespace: shpo",
            "HTTPRoute shpo/cart: its parent",
        ),
        (
            "cart-v2",
            "cart-v3",
            "the mesh has no Service shop/cart-v3 with port 80",
        ),
        (
            "name: cart}",
            "name: crat}",
            "a policy targets Service shop/crat",
        ),
    ];
    for (from, to, warning) in slips {
        proxy.reload(|| folder.edit(from, to));
        proxy.wait_for_log(&[warning]);
    }
    drop(proxy);
    let proxy = pod.enter(|| Proxy::start(&mut folder.proxy()));
    proxy.wait_for_log(&[slips[5].2]);
}

#[test]
fn a_mistake_in_a_route_stops_the_start_and_fails_validate() {
    let (lan, folder) = (Lan::new().unwrap(), Folder::new());
    let pod = lan.join(1).unwrap();
    for (from, to, line, cause) in [
        ("HTTPRoute", "HttpRoute", 1, "write HTTPRoute of"),
        ("HTTPRoute", "HTTPRoutes", 1, "write HTTPRoute of"),
        (
            "gateway.networking",
            "networking",
            1,
            "of gateway.networking.k8s.io/v1",
        ),
        (
            "5s",
            "700",
            7,
            r#"timeouts.request: "700" is not a duration"#,
        ),
        ("backendRefs", "backendRef", 7, "unknown field `backendRef`"),
        (
            "timeouts: {request: 5s}",
            "matches: [method: get]",
            7,
            "in capitals",
        ),
    ] {
        folder.edit(from, to);
        for mut command in [folder.proxy(), folder.validate()] {
            let output = pod.enter(|| command.output()).unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            let text = text.replace('\\', "");
            assert_eq!(output.status.code(), Some(1), "{to}: {text}");
            let place = format!("resources.yaml:{line}");
            assert!(
                text.contains(&place) && text.contains(cause),
                "{to}: {text}"
            );
            assert!(!text.contains("get 500"), "{text}");
        }
    }
}
