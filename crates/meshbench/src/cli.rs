//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, value_parser};

use crate::cluster::{Agent, ClusterInfo, LoadCommand, StudyFlags};
use crate::gate::Gate;
use crate::load::Sender;
use crate::place::LinkSpec;
use crate::process::reaper;
use crate::study::{MAX_PODS, MAX_ROUNDS, Plan, Revision, Source, Study, Target, parse_length};
use crate::tools::{Tool, Tools};

/// Runs studies that compare data planes, and writes the report.
#[derive(Parser)]
#[command(
    name = "meshbench",
    version,
    after_help = "Example:\n  meshbench run quick --out results"
)]
pub(crate) enum Command {
    Run(Box<Run>),
    /// Write a study's report again from the runs in its folder, or join several in one
    #[command(after_help = "Examples:
  meshbench report meshbench-results/quick
  meshbench report staging production --out both")]
    Report {
        /// The --out of earlier runs, finished or not
        #[arg(required = true, value_name = "DIR")]
        dirs: Vec<PathBuf>,
        /// Where to write the joined report
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    Load(Box<LoadCommand>),
    /// Remove the namespaces that meshbench has left in a cluster
    #[command(after_help = "Example:\n  meshbench cleanup --context staging")]
    Cleanup {
        /// The cluster's kubectl context
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        context: String,
        /// Only those of this run, wherever it was started [default: of every run that has ended on this machine]
        #[arg(long, value_name = "ID")]
        run: Option<String>,
        /// Also those of runs that are going, or may be
        #[arg(long)]
        all: bool,
    },
    /// Say which studies can run on this machine, and what would enable the rest
    #[command(after_help = "Example:\n  sudo meshbench doctor --envoy ./envoy")]
    Doctor(Programs),
    #[command(name = reaper::SUBCOMMAND, hide = true)]
    Reaper,
    #[command(subcommand, hide = true)]
    Agent(Agent),
}

/// Run a study, print its figures and write its report
#[derive(Args)]
#[command(after_help = "Examples:
  meshbench run quick --out results
  sudo meshbench run efficiency --ztunnel ./ztunnel --measures bulk,requests --rounds 5
  meshbench run encryption --context staging --repository registry.example/mesh --tag 0.2.0")]
pub(crate) struct Run {
    /// A built-in study, or the path of a study file
    ///
    /// quick: what mutual TLS and 1,000 rules cost. Under a minute, with no root and no other program
    ///
    /// efficiency: Culvert against ztunnel and Envoy, and loadgen against wrk and Fortio
    ///
    /// network: slow, long and lossy links, outages and slow readers, beside plain TCP
    ///
    /// upgrade: how many open connections outlast upgrades of Culvert and of ztunnel, and their pauses
    ///
    /// security-policy, overhead, egress, throughput: Istio's four performance studies
    ///
    /// encryption: what each way of encrypting traffic costs in a cluster
    ///
    /// waypoint: Culvert against Envoy, as a waypoint that routes to three endpoints
    #[arg(value_parser = parse_study)]
    study: String,
    /// Where to write report.html and runs/ [default: meshbench-results/STUDY]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Take only these measures, or only those with these loads [default: all]
    ///
    /// quick: latency, requests
    ///
    /// efficiency: bulk, requests, latency, connections, memory, node-bulk, node-requests, http,
    /// grpc, rules, jwt, decision, loadgen-http1, loadgen-h2c, loadgen-paced
    ///
    /// network: sharing, long, lossy, outage, slow-readers; or part of sharing, such as 10mbit,
    /// uploads or 10mbit-16-downloads
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    measures: Vec<String>,
    /// Take only these variants, and those with no proxy [default: all]
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    variants: Vec<String>,
    /// What the TLS loads of a study, such as egress, call
    #[arg(long, value_enum, default_value_t)]
    target: Target,
    /// Run at the study's full length, which can take days
    #[arg(long)]
    full: bool,
    /// How often to run everything [default: the study's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_ROUNDS)))]
    rounds: Option<u32>,
    /// The length of each run, such as 500ms or 3s [default: the study's own]
    #[arg(long, value_parser = parse_length)]
    duration: Option<Duration>,
    /// The number of pods to project to [default: the study's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_PODS)))]
    fleet: Option<u32>,
    /// Go on with the study in the output folder. Only --rounds and --fleet may differ
    #[arg(long, conflicts_with = "seed")]
    pub(crate) resume: bool,
    /// Repeat the order of the runs of an earlier report [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u32>,
    #[command(flatten)]
    pub(crate) gate: Gate,
    #[command(flatten)]
    link: LinkSpec,
    #[command(flatten)]
    pub(crate) programs: Programs,
    #[command(flatten)]
    pub(crate) cluster: StudyFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Programs (by default, beside meshbench or on PATH)")]
pub(crate) struct Programs {
    /// Culvert
    #[arg(long, value_name = "PATH")]
    culvert: Option<PathBuf>,
    /// Release 0.1.0 of Culvert, which the target for gRPC is set against
    #[arg(long, value_name = "PATH")]
    first_culvert: Option<PathBuf>,
    /// loadgen
    #[arg(long, value_name = "PATH")]
    loadgen: Option<PathBuf>,
    /// Istio's ztunnel; a stock build will do
    #[arg(long, value_name = "PATH")]
    ztunnel: Option<PathBuf>,
    /// Envoy
    #[arg(long, value_name = "PATH")]
    envoy: Option<PathBuf>,
    /// Fortio
    #[arg(long, value_name = "PATH")]
    fortio: Option<PathBuf>,
    /// WireGuard in user space
    #[arg(long, value_name = "PATH")]
    wireguard_go: Option<PathBuf>,
    /// MongoDB's server
    #[arg(long, value_name = "PATH")]
    mongod: Option<PathBuf>,
}

impl Run {
    pub(crate) fn plan(&self, tools: &Tools, cluster: Option<ClusterInfo>) -> Result<Plan> {
        Ok(Plan {
            source: Source::find(&self.study)?,
            revision: Revision::default(),
            link: self.link,
            measures: self.measures.clone(),
            variants: self.variants.clone(),
            target: self.target,
            full: self.full,
            rounds: self.rounds,
            duration: self.duration,
            fleet: self.fleet,
            sender: if cluster.is_some() {
                Sender::Loadgen
            } else {
                Sender::best(tools)
            },
            cluster,
        })
    }

    pub(crate) fn out(&self, study: &Study) -> PathBuf {
        let default = || Path::new("meshbench-results").join(study.name);
        self.out.clone().unwrap_or_else(default)
    }
}

impl Programs {
    pub(crate) fn tools(&self) -> Result<Tools> {
        let given = [
            (Tool::Culvert, &self.culvert),
            (Tool::FirstCulvert, &self.first_culvert),
            (Tool::Loadgen, &self.loadgen),
            (Tool::Ztunnel, &self.ztunnel),
            (Tool::Envoy, &self.envoy),
            (Tool::Fortio, &self.fortio),
            (Tool::WireguardGo, &self.wireguard_go),
            (Tool::Mongod, &self.mongod),
        ];
        Tools::new((given.into_iter()).filter_map(|(tool, path)| Some((tool, path.clone()?))))
    }
}

fn parse_study(text: &str) -> Result<String, String> {
    if Source::is_built_in(text) || Path::new(text).exists() {
        return Ok(text.to_owned());
    }
    let names = Vec::from_iter(Source::built_in().map(|(name, _)| name));
    Err(format!(
        "no such file or study; possible values: {}",
        names.join(", ")
    ))
}
