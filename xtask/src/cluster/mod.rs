//! `cargo xtask cluster`: the front of the scripts in `deploy/cluster`.

mod bench;
mod images;
mod scripts;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(crate) use self::bench::ClusterBench;
use self::scripts::{Kindnet, Scripts, finish};
use crate::programs::{Build, Programs};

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
        #[command(flatten)]
        kindnet: Kindnet,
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
    /// Install Linkerd
    Linkerd {
        /// The folder of controller, linkerd-policy-controller, linkerd2-proxy, linkerd2-proxy-identity and linkerd2-proxy-init
        #[arg(long, value_name = "DIR")]
        bin_dir: PathBuf,
        /// The folder of its charts linkerd-crds and linkerd-control-plane
        #[arg(long, value_name = "DIR")]
        charts: PathBuf,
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
            Action::Up { ttl, kindnet } => scripts.up(ttl, false, &kindnet),
            Action::Down => scripts.down(),
            Action::Load {
                programs,
                mut archives,
            } => {
                if archives.is_empty() {
                    let build = Build::host(&programs.folder(&["culvert", "loadgen"])?)?;
                    archives =
                        crate::images::pack(&[build], &scripts.images(), "localhost", "dev")?;
                }
                scripts.cluster("load", archives)
            }
            Action::Istio {
                bin_dir,
                charts,
                gateway_api,
            } => scripts.istio(&bin_dir, &charts, gateway_api.as_deref()),
            Action::Linkerd { bin_dir, charts } => scripts.linkerd(&bin_dir, &charts),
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

/// Replaces this process, which leaves signals and the exit status to the command.
fn hand_over(command: &mut Command, given: Arguments) -> Result<()> {
    Err(command.args(given.args).exec()).context("cannot run cluster.sh")
}
