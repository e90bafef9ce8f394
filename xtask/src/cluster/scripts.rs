//! Running the scripts in `deploy/cluster`, with the images that each needs.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use super::images;
use crate::shell;

pub(super) const PROGRAMS: &[(&str, &str)] = &[
    ("cc", "Debian: build-essential"),
    ("conntrack", "Debian: conntrack"),
    ("containerd", "Debian: containerd"),
    ("coredns", "conda-forge: coredns"),
    ("etcd", "conda-forge: etcd"),
    ("helm", "conda-forge: kubernetes-helm"),
    ("ip", "Debian: iproute2"),
    ("iptables", "Debian: iptables"),
    ("jq", "Debian: jq"),
    ("kube-apiserver", "conda-forge: kubernetes-server"),
    ("kubectl", "conda-forge: kubernetes-client"),
    ("kubelet", "conda-forge: kubernetes-node"),
    ("openssl", "Debian: openssl"),
    ("pgrep", "Debian: procps"),
    ("runc", "Debian: runc"),
];

#[derive(clap::Args)]
pub(super) struct Kindnet {
    /// Make kindnet the local cluster's network, from the kindnetd and cni-kindnet in this folder
    #[arg(long, value_name = "DIR", requires = "kindnet_manifest")]
    pub(super) kindnet_bin_dir: Option<PathBuf>,
    /// kindnet's install-kindnet.yaml
    #[arg(long, value_name = "FILE", requires = "kindnet_bin_dir")]
    kindnet_manifest: Option<PathBuf>,
}

pub(super) struct Scripts {
    pub(super) dir: PathBuf,
    state: PathBuf,
}

impl Scripts {
    pub(super) fn new(state: Option<PathBuf>) -> Result<Self> {
        let state = state
            .or_else(|| Some(env::home_dir()?.join(".cache/culvert-cluster")))
            .context("there is no home folder; give --state")?;
        let dir = shell::workspace()?.current_dir().join("deploy/cluster");
        Ok(Self {
            dir: fs::canonicalize(dir)?,
            state: path::absolute(state)?,
        })
    }

    pub(super) fn images(&self) -> PathBuf {
        self.state.join("images")
    }

    /// With `eager_metrics`, kubelets sample containers ten times as often, so that runs can be short.
    pub(super) fn up(&self, ttl: u32, eager_metrics: bool, kindnet: &Kindnet) -> Result<()> {
        shell::require(&shell::missing_programs(PROGRAMS))?;
        let mut up = self.command("up");
        up.args(images::system(&self.images())?)
            .env("TTL", ttl.to_string());
        up.env_remove("KINDNET");
        if let (Some(bin), Some(manifest)) = (&kindnet.kindnet_bin_dir, &kindnet.kindnet_manifest) {
            up.env("KINDNET", canonical(manifest)?);
            up.arg(images::kindnet(bin, &self.images())?);
        }
        finish(up.env("HOUSEKEEPING", if eager_metrics { "1s" } else { "10s" }))
    }

    pub(super) fn down(&self) -> Result<()> {
        finish(&mut self.command("down"))
    }

    pub(super) fn istio(
        &self,
        bin_dir: &Path,
        charts: &Path,
        gateway_api: Option<&Path>,
    ) -> Result<()> {
        ensure!(
            charts.join("ztunnel/Chart.yaml").is_file(),
            "{} has no ztunnel chart; give Istio's manifests/charts",
            charts.display()
        );
        self.cluster("load", images::istio(bin_dir, &self.images())?)?;
        self.remember("istio-bin", bin_dir)?;
        self.remember("istio-charts", charts)?;
        if let Some(crds) = gateway_api {
            self.remember("gateway-api.yaml", crds)?;
        }
        self.cluster("exec", [self.dir.join("istio.sh")])
    }

    pub(super) fn linkerd(&self, bin_dir: &Path, charts: &Path) -> Result<()> {
        for chart in ["linkerd-crds", "linkerd-control-plane"] {
            ensure!(
                charts.join(chart).join("Chart.yaml").is_file(),
                "{} has no chart {chart}; give the folder of Linkerd's charts",
                charts.display()
            );
        }
        self.cluster("load", images::linkerd(bin_dir, &self.images())?)?;
        self.cluster("exec", [self.dir.join("linkerd.sh"), canonical(charts)?])
    }

    pub(super) fn command(&self, action: &str) -> Command {
        let mut command = Command::new(self.dir.join("cluster.sh"));
        command.arg(action).env("STATE", &self.state);
        command
    }

    pub(super) fn cluster(
        &self,
        action: &str,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<()> {
        finish(self.command(action).args(args))
    }

    /// Leaves a link for the scripts that run later.
    fn remember(&self, name: &str, given: &Path) -> Result<()> {
        let link = self.state.join(name);
        Shell::new()?.remove_path(&link)?;
        Ok(symlink(canonical(given)?, link)?)
    }
}

fn canonical(given: &Path) -> Result<PathBuf> {
    fs::canonicalize(given).with_context(|| format!("cannot find {}", given.display()))
}

pub(super) fn finish(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run cluster.sh")?;
    ensure!(status.success(), "the task failed; see above");
    Ok(())
}
