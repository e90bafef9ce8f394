use serde_json::json;
use xshell::cmd;

use crate::{Resources, named, workspace};

fn render(variant: &str) -> Resources {
    let sh = workspace();
    let kustomize = cmd!(sh, "kubectl kustomize deploy/examples/sidecar/{variant}");
    Resources::parse(&kustomize.read().unwrap())
}

#[test]
fn only_the_proxys_user_escapes_capture() {
    for variant in ["istiod", "files"] {
        let resources = render(variant);
        let deployments = resources.of_kind("Deployment");
        assert_eq!(deployments.len(), 2);
        for deployment in deployments {
            let pod = &deployment["spec"]["template"]["spec"];
            let (capture, proxy) = (&pod["initContainers"][0], &pod["initContainers"][1]);
            let user = &proxy["securityContext"]["runAsUser"];
            assert_eq!(
                capture["args"],
                json!(["install", "--proxy-uid", user.to_string()])
            );
            assert_ne!(&pod["containers"][0]["securityContext"]["runAsUser"], user);
            for mount in proxy["volumeMounts"].as_array().unwrap() {
                let name = mount["name"].as_str().unwrap();
                assert!(
                    named(&pod["volumes"], name).is_object(),
                    "{variant}: {name}"
                );
            }
        }
    }
}

#[test]
fn each_deployment_mounts_its_own_certificate() {
    let resources = render("files");
    let secrets = resources
        .of_kind("Deployment")
        .into_iter()
        .map(|deployment| {
            let volumes = &deployment["spec"]["template"]["spec"]["volumes"];
            &named(volumes, "certificates")["secret"]["secretName"]
        });
    assert_eq!(secrets.collect::<Vec<_>>(), ["client", "server"]);
}
