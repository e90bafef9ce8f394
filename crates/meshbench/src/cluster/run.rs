//! One measured run on a deployment.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::bundle::Bundle;
use super::deployment::Deployment;
use super::distributed::{self, DistributedLoad};
use super::kubectl::Kubectl;
use super::pods::{APP, BULK_PORT, HTTP_PORT};
use super::usage::{self, Container, SAMPLE_LIMIT, Series};
use crate::load::{Load, Metric, RunFlag, Sample, Usage, remote};
use crate::place::Side;
use crate::process::{TIMEOUT, pause};
use crate::study::Measure;

pub(super) fn run(
    kubectl: &Kubectl,
    deployment: &Deployment,
    measure: &Measure,
    load: Load,
) -> Result<Sample> {
    let wants = |test: fn(Metric) -> bool| measure.figures.iter().any(|it| test(it.metric));
    let proxies = match wants(Metric::is_of_proxies) {
        true => &deployment.proxies[..],
        false => &[],
    };
    let nodes = [&deployment.clients[0].node, &deployment.server.node];
    let nodes = BTreeSet::from_iter(nodes.into_iter().filter(|_| wants(Metric::is_of_machine)));
    let mut series = Vec::from_iter(nodes.iter().map(|node| Series::of_node(node)));
    series.extend(
        proxies
            .iter()
            .flat_map(|it| [Series::cpu(&it.container), Series::memory(&it.container)]),
    );
    // The baseline waits for samples too. A shorter run would meet fewer stalls, and have a shorter tail.
    if series.is_empty() && wants(Metric::is_of_proxies) {
        series.push(Series::cpu(&Container {
            node: deployment.server.node.clone(),
            namespace: deployment.server.namespace.clone(),
            pod: deployment.server.name.clone(),
            name: APP,
        }));
    }

    let (warm_up, length) = match load {
        Load::Requests(load) => (load.warm_up(), load.length(measure.length)),
        _ => (Duration::ZERO, measure.length),
    };
    let bound = match series.is_empty() {
        true => length,
        false => length + SAMPLE_LIMIT + TIMEOUT,
    };
    let mut distributed = DistributedLoad::start(
        kubectl,
        &deployment.clients,
        warm_up,
        &Bundle::default(),
        |index| match load {
            Load::Requests(load) => remote::request_arguments(
                distributed::share(
                    index,
                    deployment.clients.len() as u32,
                    load.connections,
                    load.rate,
                ),
                (deployment.entry, HTTP_PORT).into(),
                deployment.authorization.as_deref(),
                [warm_up, bound],
            ),
            _ => remote::bulk_arguments((deployment.entry, BULK_PORT).into(), bound),
        },
    )?;
    let (mut windows, mut is_stopped_as_planned) = (Default::default(), false);
    if !series.is_empty() {
        // The margin keeps a sample from before the first call out of the window.
        let under_way = distributed.starts_here + Duration::from_millis(100);
        pause(under_way.saturating_duration_since(Instant::now()))?;
        let end = distributed.starts_here + length;
        windows = usage::watch(kubectl, series, end, || distributed.is_whole())?;
        is_stopped_as_planned = distributed.is_whole();
        distributed.stop();
    }
    let mut parts = distributed.finish(length)?;
    for part in parts.each.iter_mut().flatten() {
        // A paced run is one step, and results with steps cannot be merged.
        part.steps.clear();
        part.unfinished.take_if(|_| is_stopped_as_planned);
    }
    let result = parts.merge()?;

    let sum = |series: Vec<Series>, of: fn(usage::Window) -> Option<f64>| {
        let each = series.iter().map(|series| of(*windows.get(series)?));
        each.sum::<Option<f64>>().filter(|_| !series.is_empty())
    };
    let cpu = |only: Option<Side>| {
        let own = proxies
            .iter()
            .filter(|it| only.is_none() || it.side == only);
        sum(
            own.map(|it| Series::cpu(&it.container)).collect(),
            usage::Window::rate,
        )
    };
    let usage = Usage {
        proxies: cpu(None),
        server_proxy: cpu(Some(Side::Server)),
        machine: sum(
            nodes.iter().map(|node| Series::of_node(node)).collect(),
            usage::Window::rate,
        ),
        memory: sum(
            proxies
                .iter()
                .map(|it| Series::memory(&it.container))
                .collect(),
            usage::Window::last,
        ),
    };
    let pods = result
        .pods
        .clone()
        .context("a merged result has its pods")?;
    let fault = result
        .verdict
        .as_ref()
        .map(|it| it.explanation.trim_end_matches('.').to_owned());
    let mut sample = remote::sample(load, result, usage);
    if !pods.lost.is_empty() {
        sample.flag = fault.map(RunFlag::Errors);
    } else if !pods.late.is_empty() && !matches!(sample.flag, Some(RunFlag::Errors(_))) {
        sample.flag = fault.map(RunFlag::Shortfall);
    } else if !proxies.is_empty() && usage.proxies.is_none() {
        sample
            .flag
            .get_or_insert(RunFlag::Errors("a proxy restarted".to_owned()));
    }
    Ok(sample)
}
