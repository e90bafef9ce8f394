//! `cargo xtask images`: container images, made with no registry and no daemon.

mod archive;
mod ours;
mod rootfs;
mod studies;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::programs::{Build, Builds};
use crate::shell;

pub(crate) use self::archive::Image;
use self::ours::roots;
pub(crate) use self::rootfs::Rootfs;
pub(crate) use self::studies::{envoy, envoy_binary, meshbench};

/// Pack the culvert, culvert-capture and loadgen images
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cargo xtask images
  cargo xtask images --repository registry.example/mesh --tag 0.2.0
  cargo xtask images --arch amd64,arm64
  cargo xtask images --bin-dir target/debug")]
pub(crate) struct Images {
    #[command(flatten)]
    builds: Builds,
    /// Where to write NAME.tar, and its files unpacked as NAME.rootfs
    #[arg(long, value_name = "DIR", default_value = "target/images")]
    out: PathBuf,
    /// What precedes each image's name
    #[arg(long, default_value = "localhost", value_parser = repository)]
    repository: String,
    /// What follows it
    #[arg(long, default_value = "dev", value_parser = tag)]
    tag: String,
    /// Also pack the meshbench image, which studies in Kubernetes need
    #[arg(long)]
    meshbench: bool,
}

const CULVERT: Image = Image {
    name: "culvert",
    user: "1337:1337",
    entrypoint: &["/usr/local/bin/culvert"],
    command: &["proxy"],
    ports: &[15008, 15020, 15021],
    workdir: "/",
};

/// Apart from the proxy's image, so that the one that runs all day holds no firewall tools.
const CAPTURE: Image = Image {
    name: "culvert-capture",
    entrypoint: &["/usr/local/bin/culvert", "capture"],
    ..Image::DEFAULT
};

/// Starts as Fortio's image does.
const LOADGEN: Image = Image {
    name: "loadgen",
    entrypoint: &["/usr/bin/fortio"],
    command: &["server"],
    ports: &[8078, 8079, 8080, 8081],
    workdir: "/var/lib/fortio",
    ..Image::DEFAULT
};

impl Images {
    pub(crate) fn run(self) -> Result<()> {
        let names = ["culvert", "loadgen", "meshbench"];
        let builds = self.builds.get(&names[..2 + usize::from(self.meshbench)])?;
        let mut archives = pack(&builds, &self.out, &self.repository, &self.tag)?;
        if self.meshbench {
            archives.push(meshbench(&builds, &self.out, &self.repository, &self.tag)?);
        }
        for archive in archives {
            let megabytes = fs::metadata(&archive)?.len() as f64 / 1e6;
            println!("{} ({megabytes:.1} MB)", archive.display());
        }
        Ok(())
    }
}

/// Writes our three images into `out`, and returns their archives.
pub(crate) fn pack(
    builds: &[Build],
    out: &Path,
    repository: &str,
    tag: &str,
) -> Result<Vec<PathBuf>> {
    shell::require(&shell::missing_programs(&[
        ("ldd", "Debian: libc-bin"),
        ("strip", "Debian: binutils"),
        ("tar", "Debian: tar"),
    ]))?;
    let culvert = roots(&CULVERT, &["culvert"], builds, out, |root| {
        root.name_resolution()?;
        root.trust_roots()
    })?;
    let capture = roots(&CAPTURE, &["culvert"], builds, out, |root| {
        root.iptables()?;
        root.system_program("ip", "iproute2", "/usr/sbin/ip")
    })?;
    let loadgen = roots(&LOADGEN, &["loadgen"], builds, out, |root| {
        root.name_resolution()?;
        root.trust_roots()?;
        root.link("/usr/bin/fortio", "../local/bin/loadgen")?;
        root.folder("/etc/fortio", 0o755)?;
        root.folder(LOADGEN.workdir, 0o1777)
    })?;
    [(CULVERT, culvert), (CAPTURE, capture), (LOADGEN, loadgen)]
        .iter()
        .map(|(image, roots)| image.write(roots, repository, tag))
        .collect()
}

pub(crate) fn repository(text: &str) -> Result<String> {
    let is_part = |part: &str| {
        let allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-' | ':');
        !part.is_empty() && part.chars().all(allowed)
    };
    ensure!(
        text.split('/').all(is_part),
        "give a host and perhaps a path, in lower case, like registry.example/mesh"
    );
    Ok(text.to_owned())
}

fn tag(text: &str) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    ensure!(
        (1..=128).contains(&text.len())
            && text.chars().all(allowed)
            && !text.starts_with(['.', '-']),
        "give up to 128 letters, digits, dots, dashes and underscores, like 0.1.0"
    );
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_that_no_runtime_would_load_are_refused() {
        assert!(repository("registry.example:5000/mesh").is_ok());
        for bad in ["", "Mesh", "https://registry.example", "registry.example/"] {
            assert!(repository(bad).is_err(), "{bad}");
        }
        assert!(tag("v0.1.0-RC_1").is_ok());
        for bad in ["", "-rc", "0.1.0+build", "feature/x"] {
            assert!(tag(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_containerfile_describes_the_same_images() {
        let containerfile = include_str!("../../../deploy/images/Containerfile");
        for image in [CULVERT, CAPTURE, LOADGEN] {
            let Image {
                name,
                user,
                workdir,
                ..
            } = image;
            let mut stage = format!(
                "FROM scratch AS {name}\nCOPY --from=build /images/{name}.rootfs/ /\n\
                 ENV {}\nUSER {user}\nWORKDIR {workdir}\n",
                archive::PATH
            );
            if !image.ports.is_empty() {
                let ports: String = image.ports.iter().map(|port| format!(" {port}")).collect();
                stage += &format!("EXPOSE{ports}\n");
            }
            stage += &format!("ENTRYPOINT {}\n", json!(image.entrypoint));
            stage += &format!("CMD {}\n", json!(image.command));
            assert!(containerfile.contains(&stage), "expected:\n{stage}");
        }
    }
}
