//! An image as one file, which is both an OCI layout and what `docker save` writes.

use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};
use xshell::{Shell, cmd};

use super::Rootfs;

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

    /// Writes `NAME.tar` beside `root`, and returns its path.
    pub(crate) fn write(&self, root: &Rootfs, repository: &str, tag: &str) -> Result<PathBuf> {
        let sh = Shell::new()?;
        let layout = sh.create_temp_dir()?;
        sh.change_dir(layout.path());
        sh.create_dir("blobs/sha256")?;

        let files = root.dir();
        let tar = || cmd!(sh, "tar --create {REPRODUCIBLE...}").quiet();
        tar()
            .args(["--file=blob", "-C"])
            .arg(files)
            .arg(".")
            .run()?;
        let layer = store(&sh, "layer.v1.tar")?;

        sh.write_file("blob", self.config(&layer)?.to_string())?;
        let config = store(&sh, "config.v1+json")?;

        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config.descriptor,
            "layers": [layer.descriptor],
        });
        sh.write_file("blob", manifest.to_string())?;
        let mut manifest = store(&sh, "manifest.v1+json")?.descriptor;

        let reference = format!("{repository}/{}:{tag}", self.name);
        manifest["annotations"] = json!({
            "io.containerd.image.name": reference,
            "org.opencontainers.image.ref.name": reference,
        });
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        let docker =
            json!([{"Config": config.path, "RepoTags": [reference], "Layers": [layer.path]}]);
        sh.write_file("index.json", index.to_string())?;
        sh.write_file("manifest.json", docker.to_string())?;
        sh.write_file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)?;

        let archive = files.with_extension("tar");
        tar()
            .args(["--mode=u=rwX,go=rX,a-s", "--file"])
            .arg(&archive)
            .args(["blobs", "index.json", "manifest.json", "oci-layout"])
            .run()?;
        Ok(archive)
    }

    fn config(&self, layer: &Blob) -> Result<Value> {
        let architecture = match ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => bail!("images can be packed on x86_64 and aarch64, not on {other}"),
        };
        let ports = self.ports.iter();
        let ports: Map<_, _> = ports
            .map(|port| (format!("{port}/tcp"), json!({})))
            .collect();
        Ok(json!({
            "created": "1970-01-01T00:00:00Z",
            "os": "linux",
            "architecture": architecture,
            "config": {
                "User": self.user,
                "Env": [PATH],
                "Entrypoint": self.entrypoint,
                "Cmd": self.command,
                "ExposedPorts": ports,
                "WorkingDir": self.workdir,
            },
            "rootfs": {"type": "layers", "diff_ids": [layer.descriptor["digest"]]},
        }))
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
