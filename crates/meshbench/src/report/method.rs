//! How, where and with what the figures were taken.

use std::time::Duration;

use culvert_results::go;
use culvert_results::page::{Html, Page};

use super::paths::shorten;
use crate::load::{Load, whole_seconds};
use crate::plane::{Plane, WORKERS};
use crate::results::{Proof, Results};

pub(super) fn describe(page: &mut Page, results: &Results) {
    page.section("Method").push(Html::list(rules(results)));
    page.push(Html::facts(facts(results))).push(Html::paragraph(
        "Beside this page, runs/ has each run in Fortio's format, summary.json has every figure, \
         config/ has the generated configuration, and logs/ has each command line and its output.",
    ));
}

pub(super) fn rules(results: &Results) -> Vec<String> {
    let [deployment, counting] = match results.environment.cluster {
        None => [
            "Every run has fresh processes and a fresh network.",
            "The generator, the proxies and the application share this machine's cores, so a rate is \
             the whole chain's. Ratios carry over to other machines better than single figures.",
        ],
        Some(_) => [
            "Each variant has a namespace of its own, whose pods stay between runs. So a proxy's \
             memory can include what earlier loads left, and does not show what one load needs. An \
             installed mesh keeps its own settings.",
            "CPU and memory are the kubelet's, between two of its samples under load, and a run goes \
             on until there are two. Memory is the working set. A node proxy's figures, and the \
             machine's, include whatever else the nodes do.",
        ],
    };
    let has_stream = (results.study.trials()).any(|(_, trial)| matches!(trial.load, Load::Bulk(_)));
    let stream = "One stream can be limited by its sender's core, as is usual with no proxy. Such a run counts.";
    let is_paced = |load| matches!(load, Load::Requests(load) if load.rate.is_some());
    let has_pace = results
        .study
        .trials()
        .any(|(_, trial)| is_paced(trial.load));
    let pace = "A run at a set rate is lengthened until every connection has had as many requests, and at least two.";
    let emulation = "A thread of meshbench emulates the link, with a queue of 50 ms and 16 KiB that drops what does not fit. \
        Its CPU, which includes the kernel's work to receive packets, counts toward the machine's and toward no proxy's. \
        A run is flagged if that thread was the limit.";
    let emulation = (!results.link_proofs.is_empty()).then_some(emulation);
    let links = results
        .link_proofs
        .iter()
        .filter_map(|(link, proof)| match proof {
            Proof::Passed(seen) => Some(format!("On the link with {link}, {}.", seen.join("; "))),
            _ => None,
        });
    let has_plane = |is_it: fn(Plane) -> bool| results.study.variants().any(|it| is_it(it.plane));
    let command = has_plane(|it| matches!(it, Plane::Command(_))).then_some(
        "A command has only the settings that the study gives it, and its proof says whether it encrypts. \
         Its CPU and memory include those of the processes that it starts.",
    );
    let url = has_plane(|it| matches!(it, Plane::Url(_))).then_some(
        "What serves a URL stays running between runs, and its figures include the network on the way.",
    );
    let is_probed = |load| matches!(load, Load::Flows(flows) if flows.probed);
    let latency = match results
        .study
        .trials()
        .any(|(_, trial)| is_probed(trial.load))
    {
        true => {
            "A round trip runs from when its request was due. One that fails or has no answer stays in the percentiles, as taking at least until the run's end."
        }
        false => {
            "Latency runs from the sending of a request to the end of its answer. CPU is user and kernel time."
        }
    };
    [
        deployment,
        "Each round runs the variants of a measure back to back, in a new random order, and ratios \
         are taken within a round.",
        "An interval is for the median over rounds: their range up to eight rounds, and a \
         bootstrap from nine, never narrower than the exact binomial interval.",
        &format!(
            "Unless a variant says otherwise, proxies use mutual TLS 1.3 and {WORKERS} workers each, \
             with metrics on, access logs off, and defaults otherwise. The server's proxy admits \
             only the client, or has the policy that the variant names."
        ),
        latency,
        counting,
    ].into_iter().chain(command).chain(url).chain(has_pace.then_some(pace)).chain(has_stream.then_some(stream)).chain(emulation).map(str::to_owned).chain(links).collect()
}

pub(super) fn facts<'a>(results: &'a Results) -> Vec<(&'a str, String)> {
    let (study, environment) = (results.study, &results.environment);
    let lengths = study.measures.iter().filter_map(|measure| {
        let each = measure.trials.iter().filter_map(|trial| match trial.load {
            Load::Requests(load) => Some(load.length(measure.length)),
            Load::Decision | Load::Flows(_) | Load::Outage | Load::SlowReaders { .. } => {
                Some(measure.length)
            }
            Load::Bulk(_) => Some(whole_seconds(measure.length)),
            Load::Idle { .. } | Load::Upgrades { .. } => None,
        });
        let [least, most] = [each.clone().min()?, each.max()?]
            .map(|length| go::duration(Duration::from_millis(length.as_millis() as u64)));
        Some(match least == most {
            true => (measure.id, least),
            false => (measure.id, format!("{least} to {most}")),
        })
    });
    let lengths = match &Vec::from_iter(lengths)[..] {
        [(_, first), rest @ ..] if rest.iter().all(|(_, length)| length == first) => first.clone(),
        each => Vec::from_iter(each.iter().map(|(id, length)| format!("{id} {length}"))).join(", "),
    };
    let cluster = environment.cluster.as_ref().map(|it| {
        let nodes = Vec::from_iter(it.nodes.iter().map(|node| node.name.as_str())).join(" and ");
        format!(
            "Context {}, Kubernetes {}, on {nodes}",
            it.context, it.version
        )
    });
    let least = if cluster.is_some() { "At least " } else { "" };
    let mut facts = vec![
        ("Command", shorten(&environment.command)),
        ("Place", study.place.description().to_owned()),
        ("Cluster", cluster.unwrap_or_default()),
        (
            "Rounds",
            format!(
                "{}, shuffled with --seed {}",
                study.rounds, environment.seed
            ),
        ),
        ("Length of a run", format!("{least}{lengths}")),
        ("Kernel", environment.kernel.clone()),
        (
            "CPU",
            format!("{}, {} cores", environment.cpu, environment.cores),
        ),
        (
            "Other work on the machine",
            (environment
                .other_work
                .map(|share| format!("{:.0}%", share * 100.0)))
            .unwrap_or_default(),
        ),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    let programs = environment.programs.iter();
    facts.extend(programs.map(|(name, program)| (name.as_str(), shorten(&program.version))));
    facts
}
