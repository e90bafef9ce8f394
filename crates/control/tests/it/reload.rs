use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;

use culvert_control::{Control, LocalYaml, MeshSource};
use culvert_policy::{Connection, Scratch};
use culvert_testkit::certs::id;

use crate::{Fixture, LOCAL, snapshot};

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
    let fixture = Fixture::new();
    fixture.write("policies/p.yaml", &allow("a"));
    let mut control = fixture.load().unwrap();
    let (health, first) = (control.status().health, snapshot(&control));

    for (count, edit) in (1..).zip([
        allow("b").replace("principals", "principls"),
        "\u{feff}\n".to_owned(),
    ]) {
        fixture.write("policies/p.yaml", &edit);
        settle(&mut control).await;
        let health = &health.borrow().configuration;
        assert_eq!((health.applied, health.refused), (0, count));
        assert!(health.problem.as_ref().unwrap().contains("p.yaml"));
    }
    fs::rename(
        fixture.dir.path().join("policies"),
        fixture.dir.path().join("away"),
    )
    .unwrap();
    settle(&mut control).await;
    assert_eq!(health.borrow().configuration.refused, 3);

    fs::create_dir(fixture.dir.path().join("policies")).unwrap();
    fixture.write("policies/none.yaml", "# no policies");
    fixture.write("policies/p.yaml", &allow("a"));
    settle(&mut control).await;
    assert_eq!(health.borrow().configuration.problem, None);
    assert!(Arc::ptr_eq(&first, &snapshot(&control)));
    assert_eq!(allowed(&control), "a");

    fixture.write("policies/p.yaml", &(allow("b") + "# changed\n"));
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
    let fixture = Fixture::new();
    let mount = fixture.dir.path().join("policies");
    let publish = |version: &str, account| {
        fs::create_dir(mount.join(version)).unwrap();
        fs::write(mount.join(version).join("p.yaml"), allow(account)).unwrap();
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    publish("..1", "a");
    symlink("..data/p.yaml", mount.join("p.yaml")).unwrap();
    let mut control = fixture.load().unwrap();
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
    let fixture = Fixture::new();
    fixture.write("mesh.yaml", &mesh("10.0.0.1", "a"));
    let path = fixture.dir.path().join("mesh.yaml");
    let fixture = fixture.with_mesh(LocalYaml::File(path));
    let mut control = fixture.load().unwrap();
    let state = |control: &Control| {
        (
            snapshot(control).local().addresses[0].to_string(),
            allowed(control),
        )
    };

    fixture.write("mesh.yaml", &mesh("10.0.0.22", "b"));
    fixture.write("policies/broken.yaml", "kind: [");
    settle(&mut control).await;
    assert_eq!(state(&control), ("10.0.0.1".into(), "a".into()));

    fs::remove_file(fixture.dir.path().join("policies/broken.yaml")).unwrap();
    settle(&mut control).await;
    assert_eq!(state(&control), ("10.0.0.22".into(), "b".into()));
}

#[tokio::test]
async fn a_certificate_waits_for_its_key() {
    let fixture = Fixture::new();
    let mut control = fixture.load().unwrap();
    let (credentials, health) = (
        control.receivers().unwrap().credentials,
        control.status().health,
    );
    let renamed = id("cluster.local/ns/shop/sa/renamed");
    let issued = fixture.ca.issue_for_names(&[renamed.as_str()]);

    fixture.write("certs/cert-chain.pem", &issued.certificate);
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

    fixture.write("certs/key.pem", &issued.key);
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
    let fixture = Fixture::new();
    let mut control = fixture.load().unwrap();
    let credentials = control.receivers().unwrap().credentials;
    fixture
        .ca
        .write_expired_dir(LOCAL, fixture.dir.path().join("certs"));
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

fn deny(account: &str) -> String {
    let policy = allow(account).replace("callers", account);
    policy.replace("{rules", "{action: DENY, rules")
}

#[tokio::test]
async fn a_folder_that_is_refilled_file_by_file_never_opens() {
    let fixture = Fixture::new();
    let remove = |name| fs::remove_file(fixture.dir.path().join("policies").join(name)).unwrap();
    fixture.write("policies/a.yaml", &deny("a"));
    fixture.write("policies/b.yaml", &deny("b"));
    let mut control = fixture.load().unwrap();
    let snapshots = control.receivers().unwrap().snapshot;

    ["none.yaml", "a.yaml", "b.yaml"]
        .into_iter()
        .for_each(remove);
    settle(&mut control).await;
    // Together these pauses are longer than the wait, which each new file restarts.
    for name in ["c", "d", "a"] {
        fixture.write(&format!("policies/{name}.yaml"), &deny(name));
        settle(&mut control).await;
        settle(&mut control).await;
    }
    assert!(!snapshots.has_changed().unwrap());

    // It was meant to stay without b.yaml, and edits of another file do not put that off.
    fixture.write("policies/a.yaml", &(deny("a") + "# edited\n"));
    settle(&mut control).await;
    settle(&mut control).await;
    assert_eq!(allowed(&control), "b");
}

#[tokio::test]
async fn a_reload_on_request_waits_for_nothing() {
    let fixture = Fixture::new();
    fixture.write("policies/a.yaml", &deny("a"));
    let mut control = fixture.load().unwrap();
    let credentials = control.receivers().unwrap().credentials;
    fs::remove_file(fixture.dir.path().join("policies/a.yaml")).unwrap();
    fixture.write("policies/b.yaml", &deny("b"));
    fixture
        .ca
        .write_dir(LOCAL, fixture.dir.path().join("certs"));
    control.reload().await;
    assert_eq!(allowed(&control), "a");
    assert!(credentials.has_changed().unwrap());
}

#[tokio::test]
async fn a_config_map_may_lose_a_key_but_not_all() {
    let fixture = Fixture::new();
    let mount = fixture.dir.path().join("policies");
    let publish = |version: &str, accounts: &[&str]| {
        fs::create_dir(mount.join(version)).unwrap();
        for account in accounts {
            let name = format!("policies/{version}/{account}.yaml");
            fixture.write(&name, &deny(account));
        }
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    publish("..1", &["a", "b"]);
    let mut control = fixture.load().unwrap();
    publish("..2", &["a"]);
    settle(&mut control).await;
    assert_eq!(allowed(&control), "b");

    publish("..3", &[]);
    settle(&mut control).await;
    assert_eq!(allowed(&control), "b");
    assert_eq!(control.status().health.borrow().configuration.refused, 1);
    assert!(fixture.load().is_err());
}

#[tokio::test]
async fn a_blank_local_yaml_is_refused_on_a_node_too() {
    let mut fixture = Fixture::new();
    let path = fixture.dir.path().join("mesh.yaml");
    fixture.sources.mesh = MeshSource::Local(LocalYaml::File(path));
    fixture.sources.node = Some("node".into());
    for blank in ["", "---\n", "# generated\n", "{}"] {
        fixture.write("mesh.yaml", blank);
        let error = fixture.load().err().unwrap().to_string();
        assert!(error.contains("the file is blank"), "{error}");
    }
    fixture.write("mesh.yaml", "workloads: []");
    assert!(fixture.load().is_ok());
}
