//! How, where and with what the figures were taken.

use culvert_results::go;
use culvert_results::page::{Html, Page};

use crate::load::Load;
use crate::plane::WORKERS;
use crate::results::Results;

pub(super) fn describe(page: &mut Page, results: &Results) {
    let (study, environment) = (results.study, &results.environment);
    page.section("Method").push(Html::list([
        "Every run has fresh processes and a fresh network. Each round runs the variants of a \
         measure back to back, in a new random order, and ratios are taken within a round.",
        "An interval is for the median over rounds: their range up to eight rounds, and a \
         bootstrap from nine.",
        &format!(
            "Proxies use mutual TLS 1.3 and {WORKERS} workers each, with metrics on, access logs \
             off, and defaults otherwise. The server's proxy admits only the client's identity, \
             or has the rules that the variant names, of which only the last matches."
        ),
        "Latency runs from the sending of a request to the end of its answer. CPU is user and \
         kernel time.",
        "The generator, the proxies and the application share this machine's cores, so a rate is \
         the whole chain's. Ratios carry over to other machines better than single figures.",
    ]));

    let lengths = study.measures.iter().filter_map(|measure| {
        let length = match measure.trials.first()?.load {
            Load::Requests(_) => measure.length,
            Load::Bulk => Load::whole_seconds(measure.length),
            Load::Idle { .. } => return None,
        };
        Some(format!("{} {}", measure.id, go::duration(length)))
    });
    let mut facts = vec![
        ("Command", environment.command.clone()),
        ("Place", study.place.description().to_owned()),
        (
            "Rounds",
            format!(
                "{}, shuffled with --seed {}",
                study.rounds, environment.seed
            ),
        ),
        ("Length of a run", lengths.collect::<Vec<_>>().join(", ")),
        ("Kernel", environment.kernel.clone()),
        (
            "CPU",
            format!("{}, {} cores", environment.cpu, environment.cores),
        ),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    let programs = environment.programs.iter();
    facts.extend(programs.map(|(name, program)| (*name, program.version.clone())));
    page.push(Html::facts(facts)).push(Html::paragraph(
        "Beside this page, runs/ has each run in Fortio's format, summary.json has every figure, \
         config/ has the generated configuration, and logs/ has each command line and its output.",
    ));
}
