//! An image as one file, which is both an OCI layout and what `docker save` writes.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use xshell::{Shell, cmd};

use super::Rootfs;
use crate::arch::Arch;

pub(super) const PATH: &str = "PATH=/usr/local/bin:/usr/sbin:/usr/bin";

/// GNU tar's flags for an archive that depends on nothing but its files' names, modes and bytes.
const REPRODUCIBLE: [&str; 6] = [
    "--format=gnu",
    "--sort=name",
    "--mtime=@0",
    "--owner=0",
    "--group=0",
    "--numeric-owner",
];

/// How an image starts.
pub(crate) struct Image {
    pub(crate) name: &'static str,
    pub(crate) user: &'static str,
    pub(crate) entrypoint: &'static [&'static str],
    pub(crate) command: &'static [&'static str],
    pub(crate) ports: &'static [u16],
    pub(crate) workdir: &'static str,
}

impl Image {
    pub(crate) const DEFAULT: Self = Self {
        name: "",
        user: "0:0",
        entrypoint: &[],
        command: &[],
        ports: &[],
        workdir: "/",
    };

    /// Writes `NAME.tar` beside `roots`, which are one for each architecture, and returns its path.
    pub(crate) fn write(&self, roots: &[Rootfs], repository: &str, tag: &str) -> Result<PathBuf> {
        let sh = Shell::new()?;
        let layout = sh.create_temp_dir()?;
        sh.change_dir(layout.path());
        sh.create_dir("blobs/sha256")?;

        let reference = format!("{repository}/{}:{tag}", self.name);
        let (mut manifests, mut docker) = (Vec::new(), None);
        for root in roots {
            let [manifest, config, layer] = self.store_platform(&sh, root)?;
            manifests.push(manifest.descriptor);
            // Docker's own format has one platform under a name.
            if docker.is_none() || root.arch().is_host() {
                docker = Some(
                    json!([{"Config": config.path, "RepoTags": [reference], "Layers": [layer.path]}]),
                );
            }
        }
        let mut top = match &manifests[..] {
            [only] => only.clone(),
            _ => {
                let index = json!({
                    "schemaVersion": 2,
                    "mediaType": "application/vnd.oci.image.index.v1+json",
                    "manifests": manifests,
                });
                sh.write_file("blob", index.to_string())?;
                store(&sh, "index.v1+json")?.descriptor
            }
        };
        top["annotations"] = json!({
            "io.containerd.image.name": reference,
            "org.opencontainers.image.ref.name": reference,
        });
        let index = json!({"schemaVersion": 2, "manifests": [top]});
        sh.write_file("index.json", index.to_string())?;
        sh.write_file("manifest.json", json!(docker).to_string())?;
        sh.write_file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)?;

        let archive = roots[0].dir().with_file_name(format!("{}.tar", self.name));
        cmd!(sh, "tar --create {REPRODUCIBLE...} --file {archive}")
            .arg("--mode=u=rwX,go=rX,a-s")
            .args(["blobs", "index.json", "manifest.json", "oci-layout"])
            .quiet()
            .run()?;
        Ok(archive)
    }

    /// Returns the manifest, the configuration and the layer.
    fn store_platform(&self, sh: &Shell, root: &Rootfs) -> Result<[Blob; 3]> {
        let files = root.dir();
        cmd!(
            sh,
            "tar --create {REPRODUCIBLE...} --file=blob -C {files} ."
        )
        .quiet()
        .run()?;
        let layer = store(sh, "layer.v1.tar")?;

        sh.write_file("blob", self.config(root.arch(), &layer).to_string())?;
        let config = store(sh, "config.v1+json")?;

        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config.descriptor,
            "layers": [layer.descriptor],
        });
        sh.write_file("blob", manifest.to_string())?;
        let mut manifest = store(sh, "manifest.v1+json")?;
        manifest.descriptor["platform"] =
            json!({"os": "linux", "architecture": root.arch().to_string()});
        Ok([manifest, config, layer])
    }

    fn config(&self, arch: Arch, layer: &Blob) -> Value {
        let ports = self.ports.iter();
        let ports: Map<_, _> = ports
            .map(|port| (format!("{port}/tcp"), json!({})))
            .collect();
        json!({
            "created": "1970-01-01T00:00:00Z",
            "os": "linux",
            "architecture": arch.to_string(),
            "config": {
                "User": self.user,
                "Env": [PATH],
                "Entrypoint": self.entrypoint,
                "Cmd": self.command,
                "ExposedPorts": ports,
                "WorkingDir": self.workdir,
            },
            "rootfs": {"type": "layers", "diff_ids": [layer.descriptor["digest"]]},
        })
    }
}

struct Blob {
    path: String,
    descriptor: Value,
}

/// Moves the file `blob` to where its digest says.
fn store(sh: &Shell, kind: &str) -> Result<Blob> {
    let line = cmd!(sh, "sha256sum blob").read()?;
    let (hash, _) = line.split_once(' ').context("sha256sum printed no hash")?;
    let (path, dir) = (format!("blobs/sha256/{hash}"), sh.current_dir());
    fs::rename(dir.join("blob"), dir.join(&path))?;
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": format!("sha256:{hash}"),
        "size": fs::metadata(dir.join(&path))?.len(),
    });
    Ok(Blob { path, descriptor })
}
