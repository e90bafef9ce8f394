//! `cargo xtask cluster-bench`: the images, a cluster to put them in, and then meshbench.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGTERM};
use xshell::{Shell, cmd};

use super::scripts::{self, Kindnet, Scripts};
use crate::programs::{Build, Programs};
use crate::{images, shell};

/// The local cluster ends by itself after this many seconds, should this task be killed.
const TTL: u32 = 6 * 3600;

/// Build the images, and run one of meshbench's studies in Kubernetes
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("cluster").required(true),
    after_help = "Examples:
  sudo cargo xtask cluster-bench --local --out results
  cargo xtask cluster-bench --context staging --repository registry.example/mesh
  cargo xtask cluster-bench overhead --context staging --repository registry.example/mesh -- --rounds 6"
)]
pub(crate) struct ClusterBench {
    /// A built-in study, or the path of a study file
    #[arg(default_value = "encryption")]
    study: OsString,
    /// Use the two-node cluster of `cargo xtask cluster`, and start it unless it is up
    #[arg(long, group = "cluster")]
    local: bool,
    /// Use the cluster of this kubectl context. The current context is never assumed
    #[arg(long, group = "cluster", value_name = "NAME", requires = "repository", conflicts_with = "kindnet_bin_dir", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    context: Option<String>,
    /// Where to push the images, with podman or docker, for that cluster to pull
    #[arg(long, value_name = "HOST/PATH", conflicts_with = "local", value_parser = images::repository)]
    repository: Option<String>,
    /// Where to write report.html
    #[arg(long, value_name = "DIR", default_value = "meshbench-results/cluster")]
    out: PathBuf,
    /// Envoy, to be packed as an image [default: on PATH, if it is there]
    #[arg(long, value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// With --local: install Istio ambient from these programs, and run with ztunnel and then with Culvert
    #[arg(
        long,
        value_name = "DIR",
        requires = "istio_charts",
        conflicts_with = "context"
    )]
    istio_bin_dir: Option<PathBuf>,
    /// Istio's manifests/charts
    #[arg(long, value_name = "DIR", requires = "istio_bin_dir")]
    istio_charts: Option<PathBuf>,
    /// With --local: install Linkerd from these programs
    #[arg(
        long,
        value_name = "DIR",
        requires = "linkerd_charts",
        conflicts_with = "context"
    )]
    linkerd_bin_dir: Option<PathBuf>,
    /// The folder of Linkerd's charts
    #[arg(long, value_name = "DIR", requires = "linkerd_bin_dir")]
    linkerd_charts: Option<PathBuf>,
    #[command(flatten)]
    kindnet: Kindnet,
    /// Leave the namespaces, and the local cluster, at the end
    #[arg(long)]
    keep: bool,
    /// Print the manifests, and touch no cluster and no registry
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    programs: Programs,
    /// More flags for `meshbench run`
    #[arg(last = true, value_name = "MESHBENCH-FLAGS")]
    more: Vec<OsString>,
}

/// What the steps of the task share.
struct Task {
    given: ClusterBench,
    bin: PathBuf,
    envoy: Option<PathBuf>,
    repository: String,
    tag: String,
    interrupted: Arc<AtomicBool>,
}

impl ClusterBench {
    pub(crate) fn run(self) -> Result<()> {
        let mut missing = Vec::new();
        if !self.dry_run {
            missing = shell::missing_programs(if self.local { scripts::PROGRAMS } else { &[] });
            missing.extend(shell::missing_programs(&[(
                "wg",
                "Debian: wireguard-tools",
            )]));
            if self.local && !rustix::process::geteuid().is_root() {
                missing.push("root, to make the local cluster's namespaces".to_owned());
            }
        }
        shell::require(&missing)?;
        let bin = self.programs.folder(&["culvert", "loadgen", "meshbench"])?;
        let envoy = self.envoy.clone().or_else(|| shell::find_program("envoy"));
        let envoy = envoy.map(|path| images::envoy_binary(&path)).transpose()?;
        let task = Task {
            tag: if self.local {
                "dev".to_owned()
            } else {
                tag_of(&bin, envoy.as_deref())?
            },
            repository: self.repository.clone().unwrap_or("localhost".to_owned()),
            given: self,
            bin,
            envoy,
            interrupted: Arc::default(),
        };
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, task.interrupted.clone())?;
        }

        // This also finds a mistake in the study or the flags before anything slow is done.
        let mut rehearsal = task.study(Command::new(task.meshbench()), &task.given.out);
        rehearsal.arg("--dry-run");
        if task.given.dry_run {
            return task.wait(&mut rehearsal);
        }
        task.wait(rehearsal.stdout(std::process::Stdio::null()))?;
        match &task.given.context {
            Some(context) => task.remote(context),
            None => task.local(),
        }
    }
}

impl Task {
    fn meshbench(&self) -> PathBuf {
        self.bin.join("meshbench")
    }

    fn remote(&self, context: &str) -> Result<()> {
        let engine = ["podman", "docker"]
            .into_iter()
            .find_map(shell::find_program);
        let engine = engine.context("pushing the images needs `podman` or `docker` on PATH")?;
        let sh = Shell::new()?;
        let reach = cmd!(
            sh,
            "kubectl --context={context} get --raw /version --request-timeout=10s"
        );
        (reach.quiet().ignore_stdout().run())
            .with_context(|| format!("the cluster of {context:?} cannot be reached; check the context's name, your login and your network"))?;
        let scratch = sh.create_temp_dir()?;
        for archive in self.pack(scratch.path())? {
            let name = archive.file_stem().unwrap_or_default().display();
            let image = format!("{}/{name}:{}", self.repository, self.tag);
            eprintln!("Pushing {image}");
            self.wait(
                Command::new(&engine)
                    .args(["load", "--quiet", "--input"])
                    .arg(&archive),
            )?;
            (self.wait(Command::new(&engine).args(["push", "--quiet", &image]))).with_context(
                || format!("cannot push {image}; check --repository, and log in to its registry"),
            )?;
        }
        self.wait(
            self.study(Command::new(self.meshbench()), &self.given.out)
                .args(["--context", context]),
        )
    }

    fn local(&self) -> Result<()> {
        let scripts = Scripts::new(std::env::var_os("CULVERT_CLUSTER_STATE").map(PathBuf::from))?;
        let was_up = scripts
            .command("exec")
            .arg("true")
            .output()?
            .status
            .success();
        ensure!(
            !was_up || self.given.kindnet.kindnet_bin_dir.is_none(),
            "a cluster is up, and its network cannot be changed; take it down, or leave out --kindnet-bin-dir"
        );
        if !was_up {
            // This clears away a cluster whose time has run out.
            scripts.down()?;
            scripts.up(TTL, true, &self.given.kindnet)?;
        }
        let outcome = self.on_local(&scripts);
        if self.given.keep {
            eprintln!(
                "The cluster is kept. `cargo xtask cluster exec COMMAND` reaches it, and `cargo xtask cluster down` ends it"
            );
        } else if !was_up {
            scripts.down()?;
        }
        outcome
    }

    fn on_local(&self, scripts: &Scripts) -> Result<()> {
        let inside = |program: &Path| {
            let mut command = scripts.command("exec");
            command.arg(program);
            command
        };
        let study = |out: &Path| {
            let mut command = self.study(inside(&self.meshbench()), out);
            command.arg("--context=local");
            command
        };
        self.wait(scripts.command("load").args(self.pack(&scripts.images())?))?;
        if let (Some(bin), Some(charts)) = (&self.given.linkerd_bin_dir, &self.given.linkerd_charts)
        {
            scripts.linkerd(bin, charts)?;
        }
        let out = &self.given.out;
        let (Some(bin), Some(charts)) = (&self.given.istio_bin_dir, &self.given.istio_charts)
        else {
            return self.wait(&mut study(out));
        };
        scripts.istio(bin, charts, None)?;
        let parts = ["ztunnel", "culvert"].map(|proxy| (proxy, out.join(proxy)));
        for (proxy, out) in &parts {
            eprintln!("With {proxy} as the node proxy");
            self.wait(inside(&scripts.dir.join("node-proxy.sh")).arg(proxy))?;
            let mut study = study(out);
            // The others do not depend on the node proxy.
            if *proxy == "culvert" && self.given.study == "encryption" {
                study.arg("--variants=ambient");
            }
            self.wait(&mut study)?;
        }
        let mut join = Command::new(self.meshbench());
        self.wait(
            join.arg("report")
                .args(parts.map(|(_, out)| out))
                .arg("--out")
                .arg(out),
        )
    }

    fn pack(&self, out: &Path) -> Result<Vec<PathBuf>> {
        let (repository, tag) = (&self.repository, &self.tag);
        let builds = [Build::host(&self.bin)?];
        let mut archives = images::pack(&builds, out, repository, tag)?;
        // meshbench's image has loadgen too.
        archives.retain(|archive| !archive.ends_with("loadgen.tar"));
        archives.push(images::meshbench(&builds, out, repository, tag)?);
        if let Some(envoy) = &self.envoy {
            archives.push(images::envoy(envoy, out, repository, tag)?);
        }
        Ok(archives)
    }

    /// Adds all but the context to a command that starts meshbench.
    fn study(&self, mut command: Command, out: &Path) -> Command {
        let Self {
            given,
            repository,
            tag,
            ..
        } = self;
        command.arg("run").arg(&given.study).arg("--out").arg(out);
        command.args(["--repository", repository, "--tag", tag]);
        if self.envoy.is_some() {
            command.arg(format!("--envoy-image={repository}/envoy:{tag}"));
        }
        command
            .args(given.keep.then_some("--keep"))
            .args(&given.more);
        command
    }

    /// Runs a command to its end. It gets our signals, and the time to clean up after them.
    fn wait(&self, command: &mut Command) -> Result<()> {
        let is_interrupted = || self.interrupted.load(Ordering::SeqCst);
        ensure!(!is_interrupted(), "interrupted");
        let program = command.get_program().display().to_string();
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {program}"))?;
        while !is_interrupted() && child.try_wait()?.is_none() {
            thread::sleep(Duration::from_millis(100));
        }
        if child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&child), Signal::TERM)?;
        }
        match child.wait()?.success() {
            true => Ok(()),
            false if is_interrupted() => bail!("interrupted"),
            false => bail!("the task failed; see above"),
        }
    }
}

/// A tag that changes when a program does, so that no node runs one that it pulled earlier.
fn tag_of(bin: &Path, envoy: Option<&Path>) -> Result<String> {
    let sh = Shell::new()?;
    let ours = ["culvert", "loadgen", "meshbench"].map(|name| bin.join(name));
    let envoy = envoy.map(path::absolute).transpose()?;
    let sums = cmd!(sh, "sha256sum {ours...} {envoy...}").read()?;
    let mut tag = cmd!(sh, "sha256sum").stdin(sums).read()?;
    tag.truncate(12);
    Ok(tag)
}
