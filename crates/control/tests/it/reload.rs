use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;

use culvert_control::{Control, LocalYaml};
use culvert_policy::{Connection, Scratch};
use culvert_testkit::certs::id;

use crate::{LOCAL, Site, snapshot};

fn allow(account: &str) -> String {
    format!(
        "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {{name: callers}}\n\
         spec: {{rules: [from: [source: {{principals: [cluster.local/ns/shop/sa/{account}]}}]]}}\n"
    )
}

/// Which of the accounts `a` and `b` may connect.
fn allowed(control: &Control) -> String {
    let snapshot = snapshot(control);
    let may_connect = |account: &char| {
        let connection =
            Connection::new("10.0.0.9".parse().unwrap(), "10.0.0.1:80".parse().unwrap())
                .with_principal(&format!("cluster.local/ns/shop/sa/{account}"));
        snapshot
            .policy()
            .check_tcp(&connection, &mut Scratch::new())
            .is_allowed()
    };
    ['a', 'b'].into_iter().filter(may_connect).collect()
}

/// Polls more often than any edit needs, so that a repeated reaction would show.
async fn settle(control: &mut Control) {
    for _ in 0..4 {
        control.poll().await;
    }
}

#[tokio::test]
async fn bad_edits_keep_the_last_good_policy_and_count_once() {
    let site = Site::new();
    site.write("policies/p.yaml", &allow("a"));
    let mut control = site.load().unwrap();
    let (health, first) = (control.status().health, snapshot(&control));

    for (count, edit) in (1..).zip([
        allow("b").replace("principals", "principls"),
        "\u{feff}\n".to_owned(),
    ]) {
        site.write("policies/p.yaml", &edit);
        settle(&mut control).await;
        let health = &health.borrow().configuration;
        assert_eq!((health.applied, health.refused), (0, count));
        assert!(health.problem.as_ref().unwrap().contains("p.yaml"));
    }
    fs::rename(
        site.dir.path().join("policies"),
        site.dir.path().join("away"),
    )
    .unwrap();
    settle(&mut control).await;
    assert_eq!(health.borrow().configuration.refused, 3);

    fs::create_dir(site.dir.path().join("policies")).unwrap();
    site.write("policies/p.yaml", &allow("a"));
    settle(&mut control).await;
    assert_eq!(health.borrow().configuration.problem, None);
    assert!(Arc::ptr_eq(&first, &snapshot(&control)));
    assert_eq!(allowed(&control), "a");

    site.write("policies/p.yaml", &(allow("b") + "# changed\n"));
    settle(&mut control).await;
    assert_eq!(
        (
            allowed(&control).as_str(),
            health.borrow().configuration.applied
        ),
        ("b", 1)
    );
}

#[tokio::test]
async fn follows_a_config_map_swap() {
    let site = Site::new();
    let mount = site.dir.path().join("policies");
    let publish = |version: &str, account| {
        fs::create_dir(mount.join(version)).unwrap();
        fs::write(mount.join(version).join("p.yaml"), allow(account)).unwrap();
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    publish("..1", "a");
    symlink("..data/p.yaml", mount.join("p.yaml")).unwrap();
    let mut control = site.load().unwrap();
    settle(&mut control).await;
    assert_eq!(allowed(&control), "a");

    publish("..2", "b");
    settle(&mut control).await;
    assert_eq!(allowed(&control), "b");
}

#[tokio::test]
async fn the_local_yaml_and_the_policies_change_together_or_not_at_all() {
    let mesh = |ip: &str, account: &str| {
        format!(
            "workloads: [{{name: web, serviceAccount: web, namespace: shop, workloadIps: [{ip}]}}]\npolicies:\n\
             - {{name: p, namespace: shop, scope: Namespace, action: Allow, dryRun: false,\n   \
             rules: [[[{{principals: [!Exact cluster.local/ns/shop/sa/{account}]}}]]]}}"
        )
    };
    let site = Site::new();
    site.write("mesh.yaml", &mesh("10.0.0.1", "a"));
    let path = site.dir.path().join("mesh.yaml");
    let site = site.with_mesh(LocalYaml::File(path));
    let mut control = site.load().unwrap();
    let state = |control: &Control| {
        (
            snapshot(control).local().addresses[0].to_string(),
            allowed(control),
        )
    };

    site.write("mesh.yaml", &mesh("10.0.0.22", "b"));
    site.write("policies/broken.yaml", "kind: [");
    settle(&mut control).await;
    assert_eq!(state(&control), ("10.0.0.1".into(), "a".into()));

    fs::remove_file(site.dir.path().join("policies/broken.yaml")).unwrap();
    settle(&mut control).await;
    assert_eq!(state(&control), ("10.0.0.22".into(), "b".into()));
}

#[tokio::test]
async fn a_certificate_waits_for_its_key() {
    let site = Site::new();
    let mut control = site.load().unwrap();
    let (credentials, health) = (
        control.receivers().unwrap().credentials,
        control.status().health,
    );
    let renamed = id("cluster.local/ns/shop/sa/renamed");
    let issued = site.ca.issue_for_names(&[renamed.as_str()]);

    site.write("certs/cert-chain.pem", &issued.certificate);
    settle(&mut control).await;
    assert!(!credentials.has_changed().unwrap());
    assert!(
        health
            .borrow()
            .certificates
            .problem
            .as_ref()
            .unwrap()
            .contains("key.pem")
    );

    site.write("certs/key.pem", &issued.key);
    settle(&mut control).await;
    assert_eq!(credentials.borrow().as_ref().unwrap().id(), &renamed);
    assert_eq!(snapshot(&control).local().identity, renamed);
    let health = &health.borrow().certificates;
    assert_eq!(
        (health.applied, health.refused, &health.problem),
        (1, 1, &None)
    );
}

#[tokio::test]
async fn an_expired_certificate_does_not_replace_a_valid_one() {
    let site = Site::new();
    let mut control = site.load().unwrap();
    let credentials = control.receivers().unwrap().credentials;
    site.ca
        .write_expired_dir(LOCAL, site.dir.path().join("certs"));
    settle(&mut control).await;
    assert!(!credentials.has_changed().unwrap());
    assert!(
        control
            .status()
            .health
            .borrow()
            .certificates
            .problem
            .as_ref()
            .unwrap()
            .contains("expired")
    );
}
