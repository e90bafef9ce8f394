//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, value_parser};
use culvert_results::go;

use crate::process::reaper;
use crate::study::{Name, Study};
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
    #[command(name = reaper::SUBCOMMAND, hide = true)]
    Reaper,
}

/// Run a study, print its figures and write its report
#[derive(Args)]
#[command(after_help = "Examples:
  meshbench run quick --out results
  sudo meshbench run efficiency --ztunnel ./ztunnel --measures bulk,requests --rounds 5")]
pub(crate) struct Run {
    study: Name,
    /// Where to write report.html and runs/ [default: meshbench-results/STUDY]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Take only these measures [default: all]
    ///
    /// quick: latency, requests
    ///
    /// efficiency: bulk, requests, latency, connections, memory, rules, jwt, loadgen-http1,
    /// loadgen-h2c, loadgen-paced
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    measures: Vec<String>,
    /// How often to run everything [default: 9 for quick, 10 for efficiency]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
    /// The length of each run, such as 500ms or 3s [default: the study's own, 1s at most]
    #[arg(long, value_parser = parse_length)]
    duration: Option<Duration>,
    /// Repeat the order of the runs of an earlier report [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u32>,
    #[command(flatten)]
    programs: Programs,
}

#[derive(Args)]
#[command(next_help_heading = "Programs (by default, beside meshbench or on PATH)")]
struct Programs {
    /// Culvert
    #[arg(long, value_name = "PATH")]
    culvert: Option<PathBuf>,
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
}

impl Run {
    /// The study, as the flags adjust it.
    pub(crate) fn study(&self) -> Result<Study> {
        let mut study = Study::named(self.study);
        if !self.measures.is_empty() {
            study.select(&self.measures)?;
        }
        study.rounds = self.rounds.unwrap_or(study.rounds);
        for measure in &mut study.measures {
            measure.length = self.duration.unwrap_or(measure.length);
        }
        Ok(study)
    }

    pub(crate) fn tools(&self) -> Result<Tools> {
        let programs = &self.programs;
        let given = [
            (Tool::Culvert, &programs.culvert),
            (Tool::Loadgen, &programs.loadgen),
            (Tool::Ztunnel, &programs.ztunnel),
            (Tool::Envoy, &programs.envoy),
            (Tool::Fortio, &programs.fortio),
        ];
        Tools::new((given.into_iter()).filter_map(|(tool, path)| Some((tool, path.clone()?))))
    }

    pub(crate) fn out(&self) -> PathBuf {
        let default = || PathBuf::from("meshbench-results").join(Study::named(self.study).name);
        self.out.clone().unwrap_or_else(default)
    }
}

fn parse_length(text: &str) -> Result<Duration, String> {
    let length = go::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    (allowed.contains(&length).then_some(length)).ok_or_else(|| "give 100ms to 1h".to_owned())
}
