//! `meshbench load`: load from many pods, with no study around it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use culvert_results::format::{Unit, count};
use culvert_results::{Figure, RunResult, Timing, go, report};
use serde_json::{Value, json};

use super::api::yaml;
use super::bundle::{self, Bundle};
use super::discovery;
use super::distributed::{self, DistributedLoad};
use super::flags::Flags;
use super::kubectl::Kubectl;
use super::namespaces::{self, MeshLabels, Namespaces};
use super::pods::{self, HTTP_PORT, MAX_CLIENTS, Pod, User};
use crate::output::{self, Output};
use crate::plane::PATH;
use crate::process::interrupt;
use crate::progress::{print, say};
use crate::study::parse_length;

const CONNECTIONS_PER_POD: u32 = 8;
/// How long loadgen waits for the last streams of a run.
const STREAM_PATIENCE: Duration = Duration::from_secs(305);
const MAX_ENDPOINT_LINES: usize = 20;

/// Send load from many pods at once, and merge their results
#[derive(Args)]
#[command(after_help = "Example:
  meshbench load --context staging --pods 10 --rate 50000 http://cart.shop:8080/ -- -h2")]
pub(crate) struct LoadCommand {
    /// Anything that loadgen can call from a pod [default: those of -targets, or an echo server, whose count is checked]
    url: Option<String>,
    /// How many pods share the load
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=i64::from(MAX_CLIENTS)))]
    pods: u32,
    /// Calls per second, of all pods together; 0 is flat out
    #[arg(long, value_name = "N", default_value_t = 100)]
    rate: u32,
    /// Connections, of all pods together [default: 8 for each]
    #[arg(long, value_name = "N")]
    connections: Option<u32>,
    /// How long to send, from 100ms to 1h
    #[arg(long, default_value = "10s", value_parser = parse_length)]
    duration: Duration,
    /// Where to write report.html, result.json and each pod's result in runs/
    #[arg(long, value_name = "DIR", default_value = "meshbench-results/load")]
    out: PathBuf,
    /// Give the pods this variable, for `{env:NAME}`; may be repeated
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// More flags for `loadgen load`. The files that they name are copied to the pods
    #[arg(last = true, value_name = "LOADGEN-FLAGS")]
    more: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

impl LoadCommand {
    pub(crate) fn run(&self) -> Result<()> {
        let connections = self.connections.unwrap_or(CONNECTIONS_PER_POD * self.pods);
        ensure!(
            connections >= self.pods,
            "--connections: give at least one for each of the {} pods",
            self.pods
        );
        let warm_up = warm_up(&self.more)?;
        let mut more = self.more.clone();
        let bundle = Bundle::gather(&mut more, &self.env)?;
        if self.flags.dry_run {
            let name = "meshbench-RUN-1";
            let namespace = namespaces::namespace(&self.flags, "RUN", name, MeshLabels::default())?;
            print(&yaml(&[namespace, self.objects(name)].concat())?);
            return Ok(());
        }
        let context = self.flags.context.as_deref();
        let kubectl = Kubectl::new(
            context.context("name the cluster with --context; the current one is never assumed")?,
        )?;
        discovery::check_access(&kubectl, discovery::POD_PERMISSIONS)?;
        interrupt::listen()?;
        let output = Output::open(&self.out)?;

        let namespaces = Namespaces::new(kubectl, &self.flags);
        let namespace = namespaces.open(MeshLabels::default(), |name| Ok(self.objects(name)))?;
        say(&format!("Starting the pods in {namespace}"));
        let all = namespaces.wait(
            &namespace,
            self.pods as usize + usize::from(self.has_server()),
            pods::is_running,
        )?;
        let (kubectl, server) = (&namespaces.kubectl, Pod::all(&all, "server")?.pop());
        let counted = || {
            server
                .as_ref()
                .map(|pod| pod.ask::<u64>(kubectl, &["count"]))
                .transpose()
        };
        let own = server
            .as_ref()
            .map(|pod| format!("http://{}:{HTTP_PORT}{PATH}", pod.ip));
        let url = self.url.clone().or(own);
        // This also waits until the server listens.
        counted()?;

        say(&format!("Sending for {}", go::duration(self.duration)));
        let distributed = DistributedLoad::start(
            kubectl,
            &Pod::all(&all, "client")?,
            warm_up,
            &bundle,
            |index| {
                let rate = Some(self.rate).filter(|rate| *rate > 0);
                let (connections, rate) = distributed::share(index, self.pods, connections, rate);
                let own = format!(
                    "-c {connections} -qps {} -t {} -uniform -log-errors=false",
                    rate.unwrap_or_default(),
                    go::duration(self.duration)
                );
                let labels = format!("-labels={} pods", self.pods);
                let words = own.split(' ').map(str::to_owned).chain([labels]);
                // A later -data-part of the user's takes its place.
                let part = self
                    .has_flag("data")
                    .then(|| format!("-data-part={}/{}", index + 1, self.pods));
                words
                    .chain(part)
                    .chain(more.iter().cloned())
                    .chain(url.clone())
                    .collect()
            },
        )?;
        let may_stream = ["call", "grpc-method"].iter().any(|it| self.has_flag(it))
            || self
                .more
                .iter()
                .any(|word| word.trim_start_matches('-').starts_with("sse"));
        let parts = distributed.finish(self.duration + STREAM_PATIENCE * may_stream.into())?;
        let (mut missed, mut has_thresholds) = (Vec::new(), false);
        for (index, part) in parts.each.iter().enumerate() {
            if let Ok(result) = part {
                has_thresholds |= !result.thresholds.is_empty();
                let own = result.thresholds.iter().filter(|it| !it.passed);
                missed.extend(own.map(|it| format!("{} in pod {index}", it.rule)));
                output.save(
                    output::run_file("load", "pod", index as u32),
                    &result.to_json(),
                )?;
            }
        }
        let result = parts.merge()?;
        output.save(output::MERGED, &result.to_json())?;
        let page = output.save(output::REPORT, &report::html(std::slice::from_ref(&result)))?;
        print(&summary(&result));
        let counted = counted()?;
        if let Some(counted) = counted {
            print(&format!("The server counted {} calls.\n", count(counted)));
        }
        print(&format!("Report: {}\n", page.display()));

        ensure!(
            result.pods.as_ref().is_some_and(|it| it.lost.is_empty()),
            "a pod was lost"
        );
        ensure!(
            result.errors() == 0,
            "calls failed: {:?}",
            result.error_causes.unwrap_or_default()
        );
        ensure!(
            missed.is_empty(),
            "thresholds were missed: {}",
            missed.join(", ")
        );
        if let Some(why) = &result.unfinished {
            bail!("a pod did not finish. {why}");
        }
        ensure!(
            !has_thresholds || result.pods.as_ref().is_some_and(|it| it.late.is_empty()),
            "the thresholds were not tried under the whole load, since a pod missed the start"
        );
        // A timed warm-up's calls arrive too, and are in no result.
        ensure!(
            !warm_up.is_zero() || counted.is_none_or(|counted| counted == result.calls()),
            "the server's count differs from the pods'"
        );
        Ok(())
    }

    fn has_flag(&self, name: &str) -> bool {
        !bundle::values(&self.more, name).is_empty()
    }

    fn has_server(&self) -> bool {
        self.url.is_none() && !self.has_flag("targets")
    }

    fn objects(&self, namespace: &str) -> Vec<Value> {
        let flags = &self.flags;
        // The image is read-only, and the files for loadgen need a place.
        let mut container = pods::idle_container(flags, User::Plain);
        container["volumeMounts"] = json!([{"name": "files", "mountPath": "/tmp"}]);
        let mut client = pods::spec(flags, "client", None, container);
        client["volumes"] = json!([{"name": "files", "emptyDir": {}}]);
        let server = pods::pod(
            namespace,
            "server",
            pods::spec(flags, "server", None, pods::echo_server(flags)),
        );
        let server = self.has_server().then_some(server);
        server
            .into_iter()
            .chain([pods::clients(namespace, self.pods, client)])
            .collect()
    }
}

/// The value of `-warmup` among loadgen's flags. The last one counts.
fn warm_up(flags: &[String]) -> Result<Duration> {
    let last = bundle::values(flags, "warmup").pop();
    go::parse_duration(last.map_or("0", |(word, start)| &flags[word][start..])).context("-warmup")
}

fn summary(result: &RunResult) -> String {
    let at = |percentile| {
        Unit::Seconds.format(
            result
                .duration_histogram
                .percentile(percentile)
                .unwrap_or(f64::NAN),
        )
    };
    let mut text = format!(
        "{} calls at {}, of which {} failed. Service time: p50 {}, p99 {}.\n",
        count(result.calls()),
        Unit::PerSecond.format(result.rate()),
        count(result.errors()),
        at(50.0),
        at(99.0)
    );
    let p99 = |times: Option<&culvert_results::Times>| {
        Unit::Seconds.format(times.and_then(|it| it.percentile(99.0)).unwrap_or(f64::NAN))
    };
    text.extend(result.streams.map(|streams| {
        let first = p99(result.times.get(Timing::FirstEvent));
        format!(
            "{} events. First event: p99 {first}.\n",
            count(streams.events)
        )
    }));
    text.extend(result.endpoints.iter().take(MAX_ENDPOINT_LINES).map(|it| {
        let (calls, errors) = (count(it.calls), count(it.errors));
        let latency = p99(it.times.get(Timing::Call(Figure::Schedule)));
        format!(
            "  {}: {calls} calls, {errors} failed, p99 from the schedule {latency}\n",
            it.name
        )
    }));
    text.extend(result.pods.iter().map(|pods| format!("Pods: {pods}.\n")));
    let invalid = result.verdict.iter().filter(|verdict| !verdict.valid);
    text.extend(invalid.map(|verdict| format!("Not valid: {}\n", verdict.explanation)));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warm_up_is_found_in_either_spelling() {
        let seconds = |line: &str| {
            warm_up(&Vec::from_iter(line.split(' ').map(str::to_owned))).map(|it| it.as_secs())
        };
        for (line, expected) in [
            ("-h2", 0),
            ("-warmup 5s -h2", 5),
            ("-warmup=1s --warmup=2s", 2),
            ("-labels warmup", 0),
        ] {
            assert_eq!(seconds(line).unwrap(), expected, "{line}");
        }
        assert!(seconds("-warmup soon").is_err());
    }
}
