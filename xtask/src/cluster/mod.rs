//! `cargo xtask cluster`: the front of the scripts in `deploy/cluster`.

mod bench;
mod images;

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

pub(crate) use self::bench::ClusterBench;
use crate::images::Programs;
use crate::shell;

/// Run a two-node Kubernetes cluster in namespaces with no route out
#[derive(clap::Args)]
#[command(after_help = "Example:
  cargo xtask cluster up
  cargo xtask cluster load
  cargo xtask cluster istio --bin-dir istio/bin --charts istio/manifests/charts
  cargo xtask cluster check
  cargo xtask cluster down")]
pub(crate) struct Cluster {
    /// Where the cluster keeps its files [default: ~/.cache/culvert-cluster]
    #[arg(long, env = "CULVERT_CLUSTER_STATE", value_name = "DIR")]
    state: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start the control plane, two nodes and DNS
    Up {
        /// Seconds after which the cluster's processes end by themselves
        #[arg(long, default_value_t = 3600, value_name = "SECONDS")]
        ttl: u32,
    },
    /// End the cluster, and remove all but its logs and images
    Down,
    /// Put images on the nodes: ours, packed afresh, or the archives named
    Load {
        #[command(flatten)]
        programs: Programs,
        /// OCI or `docker save` archives
        archives: Vec<PathBuf>,
    },
    /// Install Istio ambient, with its own ztunnel
    Istio {
        /// The folder of pilot-discovery, install-cni, istio-cni, ztunnel and istioctl
        #[arg(long, value_name = "DIR")]
        bin_dir: PathBuf,
        /// Istio's manifests/charts
        #[arg(long, value_name = "DIR")]
        charts: PathBuf,
        /// The Gateway API's CRDs, which the egress gateway needs
        #[arg(long, value_name = "FILE")]
        gateway_api: Option<PathBuf>,
    },
    /// Try Culvert under Istio: every check in deploy/cluster/checks, or those named
    Check {
        /// The image of the pods that call each other: loadgen's, or Fortio's
        #[arg(long, default_value = "localhost/loadgen:dev", value_name = "IMAGE")]
        workload_image: String,
        /// Like `rollout`
        names: Vec<OsString>,
    },
    /// Run kubectl on the cluster
    Kubectl(Arguments),
    /// Run helm on the cluster
    Helm(Arguments),
    /// Run any command, such as a shell, where kubectl, helm and istioctl reach the cluster
    Exec(Arguments),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Arguments {
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

const PROGRAMS: &[(&str, &str)] = &[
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

impl Cluster {
    pub(crate) fn run(self) -> Result<()> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "the cluster needs root, to make namespaces"
        );
        let scripts = Scripts::new(self.state)?;
        if !matches!(self.action, Action::Up { .. } | Action::Down) {
            // Before anything slow is built for it.
            scripts.cluster("exec", ["true"])?;
        }
        match self.action {
            Action::Up { ttl } => scripts.up(ttl, false),
            Action::Down => scripts.down(),
            Action::Load {
                programs,
                mut archives,
            } => {
                if archives.is_empty() {
                    let bin = programs.folder(&["culvert", "loadgen"])?;
                    archives = crate::images::pack(&bin, &scripts.images(), "localhost", "dev")?;
                }
                scripts.cluster("load", archives)
            }
            Action::Istio {
                bin_dir,
                charts,
                gateway_api,
            } => scripts.istio(&bin_dir, &charts, gateway_api.as_deref()),
            Action::Check {
                workload_image,
                names,
            } => {
                let mut check = scripts.command("exec");
                check.arg(scripts.dir.join("check.sh")).args(names);
                finish(check.env("WORKLOAD_IMAGE", workload_image))
            }
            Action::Kubectl(given) => hand_over(scripts.command("exec").arg("kubectl"), given),
            Action::Helm(given) => hand_over(scripts.command("exec").arg("helm"), given),
            Action::Exec(given) => hand_over(&mut scripts.command("exec"), given),
        }
    }
}

struct Scripts {
    dir: PathBuf,
    state: PathBuf,
}

impl Scripts {
    fn new(state: Option<PathBuf>) -> Result<Self> {
        let state = state
            .or_else(|| Some(env::home_dir()?.join(".cache/culvert-cluster")))
            .context("there is no home folder; give --state")?;
        let dir = shell::workspace()?.current_dir().join("deploy/cluster");
        Ok(Self {
            dir: fs::canonicalize(dir)?,
            state: path::absolute(state)?,
        })
    }

    fn images(&self) -> PathBuf {
        self.state.join("images")
    }

    /// With `eager_metrics`, kubelets sample containers ten times as often, so that runs can be short.
    fn up(&self, ttl: u32, eager_metrics: bool) -> Result<()> {
        shell::require(&shell::missing_programs(PROGRAMS))?;
        let mut up = self.command("up");
        up.args(images::system(&self.images())?)
            .env("TTL", ttl.to_string());
        finish(up.env("HOUSEKEEPING", if eager_metrics { "1s" } else { "10s" }))
    }

    fn down(&self) -> Result<()> {
        finish(&mut self.command("down"))
    }

    fn istio(&self, bin_dir: &Path, charts: &Path, gateway_api: Option<&Path>) -> Result<()> {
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

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(self.dir.join("cluster.sh"));
        command.arg(action).env("STATE", &self.state);
        command
    }

    fn cluster(&self, action: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        finish(self.command(action).args(args))
    }

    /// Leaves a link for the scripts that run later.
    fn remember(&self, name: &str, given: &Path) -> Result<()> {
        let link = self.state.join(name);
        Shell::new()?.remove_path(&link)?;
        let target = fs::canonicalize(given).with_context(|| given.display().to_string())?;
        Ok(symlink(target, link)?)
    }
}

fn finish(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run cluster.sh")?;
    ensure!(status.success(), "the task failed; see above");
    Ok(())
}

/// Replaces this process, which leaves signals and the exit status to the command.
fn hand_over(command: &mut Command, given: Arguments) -> Result<()> {
    Err(command.args(given.args).exec()).context("cannot run cluster.sh")
}
