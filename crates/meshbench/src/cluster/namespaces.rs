//! The namespaces of one command. Everything that it makes is in them, and goes when they do.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::api::text;
use super::error::{self, ClusterError};
use super::flags::Flags;
use super::kubectl::Kubectl;
use super::labels::{MANAGED_BY, PULL_SECRET, RUN};
use super::owner::{self, Owner};
use crate::process::pause;
use crate::progress::say;

/// Long enough to pull an image.
const START_LIMIT: Duration = Duration::from_secs(300);

/// What joins a namespace to a mesh, or keeps it out.
#[derive(Default)]
pub(super) struct MeshLabels {
    pub(super) labels: BTreeMap<String, String>,
    pub(super) annotations: BTreeMap<String, String>,
}

/// A namespace, and the accounts and the secret that its pods need.
pub(super) fn namespace(
    flags: &Flags,
    run: &str,
    name: &str,
    mesh_labels: MeshLabels,
) -> Result<Vec<Value>> {
    let MeshLabels {
        mut labels,
        annotations,
    } = mesh_labels;
    labels.extend(flags.namespace_label.iter().cloned());
    labels.extend(
        [(MANAGED_BY, "meshbench"), (RUN, run)].map(|(key, value)| (key.into(), value.into())),
    );
    let mut objects = vec![json!({
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
    })];
    objects.extend(["client", "server"].map(|account| {
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account, "namespace": name}})
    }));
    if let Some(path) = &flags.pull_secret {
        let secret = fs::read_to_string(path)
            .with_context(|| format!("cannot read --pull-secret {}", path.display()))?;
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": PULL_SECRET, "namespace": name},
            "type": "kubernetes.io/dockerconfigjson",
            "stringData": {".dockerconfigjson": if flags.dry_run { "(not shown)" } else { &secret }},
        }));
    }
    Ok(objects)
}

pub(super) struct Namespaces {
    pub(super) kubectl: Kubectl,
    pub(super) flags: Flags,
    run: String,
    made: Cell<u32>,
    /// Namespaces that may still be on their way out.
    leaving: RefCell<Vec<String>>,
}

impl Namespaces {
    pub(super) fn new(kubectl: Kubectl, flags: &Flags) -> Self {
        Self {
            kubectl,
            flags: flags.clone(),
            run: format!("{:08x}", rand::random::<u32>()),
            made: Cell::new(0),
            leaving: RefCell::default(),
        }
    }

    /// Makes a namespace with the objects that `contents` gives for its name, and returns that name.
    pub(super) fn open(
        &self,
        mut mesh_labels: MeshLabels,
        contents: impl FnOnce(&str) -> Result<Vec<Value>>,
    ) -> Result<String> {
        let name = format!("meshbench-{}-{}", self.run, self.made.get() + 1);
        let owner = owner::this_process().map(|it| (owner::ANNOTATION.to_owned(), it));
        mesh_labels.annotations.extend(owner);
        let objects = [
            namespace(&self.flags, &self.run, &name, mesh_labels)?,
            contents(&name)?,
        ];
        self.made.update(|count| count + 1);
        self.kubectl.create(&objects.concat())?;
        Ok(name)
    }

    /// Waits until the namespace has `count` pods, of which `is_ready` holds, and returns them.
    pub(super) fn wait(
        &self,
        namespace: &str,
        count: usize,
        is_ready: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>> {
        let started = Instant::now();
        loop {
            pause(
                (started.elapsed() / 5).clamp(Duration::from_millis(500), Duration::from_secs(3)),
            )?;
            let objects = self
                .kubectl
                .list(&["pods,events", "--namespace", namespace])?;
            if let Some(cluster_error) = objects.iter().find_map(error::of_object) {
                bail!(cluster_error);
            }
            let (pods, events): (Vec<_>, Vec<_>) =
                objects.into_iter().partition(|it| it["kind"] == "Pod");
            if let Some(crash) = pods.iter().find_map(error::crash) {
                bail!(crash);
            }
            if pods.len() == count && pods.iter().all(&is_ready) {
                return Ok(pods);
            }
            if started.elapsed() > START_LIMIT {
                let warning = events.iter().rfind(|event| event["type"] == "Warning");
                bail!(ClusterError(format!(
                    "the pods in {namespace} did not start in {START_LIMIT:?}; the last warning: {}. \
                     Give --keep to look at them",
                    warning.map_or("none", |event| text(&event["message"]))
                )));
            }
        }
    }

    /// Begins to remove a namespace.
    pub(super) fn close(&self, namespace: &str) -> Result<()> {
        self.leaving.borrow_mut().push(namespace.to_owned());
        self.kubectl
            .delete_namespaces(&["--wait=false", namespace])
            .map(drop)
    }

    /// Waits until the closed namespaces' pods are gone, so that their removal disturbs no run.
    ///
    /// The namespaces themselves may linger: one API service that is down holds them all.
    pub(super) fn settle(&self) -> Result<()> {
        for namespace in self.leaving.take() {
            let started = Instant::now();
            while !self
                .kubectl
                .list(&["pods", "--namespace", &namespace])?
                .is_empty()
            {
                if started.elapsed() > START_LIMIT {
                    bail!(ClusterError(format!(
                        "the pods in {namespace} did not end in {START_LIMIT:?}; check their nodes, and go on with --resume"
                    )));
                }
                pause(Duration::from_secs(1))?;
            }
        }
        Ok(())
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        if self.made.get() == 0 {
            return;
        }
        let command = format!(
            "meshbench cleanup --context {} --run {}",
            self.kubectl.context, self.run
        );
        if self.flags.keep {
            return say(&format!(
                "The namespaces are kept. To remove them: {command}"
            ));
        }
        say("Removing the namespaces");
        if let Err(error) = self
            .kubectl
            .delete_namespaces(&[&selector(Some(&self.run))])
        {
            say(&format!(
                "warning: {error:#}\nNamespaces may be left. To remove them: {command}"
            ));
        }
    }
}

fn selector(run: Option<&str>) -> String {
    let run = run.map_or(RUN.to_owned(), |run| format!("{RUN}={run}"));
    format!("--selector={MANAGED_BY}=meshbench,{run}")
}

/// Removes the namespaces of one run or of all, and says what was done. Unless `force` is set, a
/// run that is going stays, and so does one that may be and was not named.
pub(crate) fn clean_up(kubectl: &Kubectl, run: Option<&str>, force: bool) -> Result<String> {
    let (mut ended, mut left) = (Vec::new(), BTreeMap::new());
    let namespaces = kubectl.list(&["namespaces", &selector(run)])?;
    for metadata in namespaces.iter().map(|it| &it["metadata"]) {
        let why = match Owner::of(text(&metadata["annotations"][owner::ANNOTATION])) {
            Owner::Running if !force => "it is running. To remove it all the same, give --all",
            Owner::Unknown if !force && run.is_none() => {
                "it was started elsewhere, and may be running. To remove it, name it with --run, or give --all"
            }
            _ => {
                ended.push(text(&metadata["name"]));
                continue;
            }
        };
        left.insert(text(&metadata["labels"][RUN]), why);
    }
    let mut report = match ended.is_empty() {
        true => "There was nothing to remove.\n".to_owned(),
        false => format!(
            "Removed {}\n",
            kubectl.delete_namespaces(&ended)?.join(", ")
        ),
    };
    report.extend(
        left.iter()
            .map(|(run, why)| format!("Left run {run}: {why}.\n")),
    );
    Ok(report)
}
