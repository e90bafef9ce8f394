//! The images, the chart, the manifests and the archive, through the programs that read them.

mod chart;
mod dist;
mod images;
mod platforms;
mod sidecar;

use serde_json::Value;
use xshell::Shell;

/// A shell at the top of the checkout.
fn workspace() -> Shell {
    let sh = Shell::new().unwrap();
    sh.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    sh
}

/// Kubernetes resources, as helm or kubectl printed them.
struct Resources(Vec<Value>);

impl Resources {
    fn parse(yaml: &str) -> Self {
        Self(serde_saphyr::from_multiple(yaml).unwrap())
    }

    fn of_kind(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|one| one["kind"] == kind).collect()
    }
}

/// The entry of `list` that has this `name`, or null.
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let mut entries = list.as_array().unwrap().iter();
    let found = entries.find(|entry| entry["name"] == name);
    found.unwrap_or(&Value::Null)
}
