//! This machine as the backend that runs a study.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::{iter, thread};

use anyhow::Result;

use super::programs::{Programs, short_digest};
use super::{LinkSpec, Place, Testbed};
use crate::bench::Bench;
use crate::environment::{Environment, Program};
use crate::load::{RunFlag, Sample};
use crate::plane::Variant;
use crate::proof;
use crate::runner::Backend;
use crate::study::{Measure, Study, Trial};
use crate::tools::Input;

pub(crate) struct Machine<'a> {
    bench: &'a Bench,
    place: Place,
    programs: Programs<'a>,
}

impl<'a> Machine<'a> {
    pub(crate) fn new(bench: &'a Bench, study: &Study) -> Self {
        let of_trials = study.trials().flat_map(|(_, trial)| trial.inputs());
        let inputs = of_trials.chain(study.variants().flat_map(Variant::inputs));
        Self {
            bench,
            place: study.place,
            programs: Programs::note(&bench.tools, inputs),
        }
    }

    /// `None` for a peer that is missing.
    fn program(&self, input: Input) -> Result<Option<Program>> {
        let Ok(path) = self.bench.tools.find(input) else {
            return Ok(None);
        };
        Ok(Some(Program {
            version: match input {
                Input::Tool(tool) => self.bench.version(tool)?,
                // Two builds often state one version, and any program may lack a flag for it.
                _ => short_digest(&path)?,
            },
            modified: path.metadata()?.mtime(),
            path: path.display().to_string(),
        }))
    }
}

impl Backend for Machine<'_> {
    fn describe(&self, study: &Study, environment: &mut Environment) -> Result<()> {
        let mut users = BTreeMap::<_, BTreeSet<_>>::new();
        for (_, trial) in study.trials() {
            for input in trial.variant.inputs() {
                users.entry(input).or_default().insert(trial.series().0);
            }
            for input in trial.load.inputs() {
                users.entry(input).or_default();
            }
        }
        for (input, users) in users {
            let name = match input {
                Input::Program(_) | Input::Data(_) if !users.is_empty() => {
                    format!("{} of {}", input.name(), Vec::from_iter(users).join(", "))
                }
                _ => input.name(),
            };
            let mut names = iter::once(name.clone()).chain((2..).map(|n| format!("{name} ({n})")));
            let name = names.find(|it| !environment.programs.contains_key(it));
            (environment.programs).extend(name.zip(self.program(input)?));
        }
        Ok(())
    }

    fn check(&self, trial: &Trial) -> Result<()> {
        trial.check(&self.bench.tools)
    }

    fn check_interoperation(&self, variant: &Variant) -> Result<()> {
        variant.check(&self.bench.tools)
    }

    fn prove(&self, variant: &Variant, with_large_transfer: bool) -> Result<Vec<String>> {
        self.programs.around(&variant.inputs(), || {
            proof::prove(self.bench, self.place, variant, with_large_transfer)
        })
    }

    fn prove_link(&self, link: LinkSpec) -> Result<Vec<String>> {
        proof::link::prove(link)
    }

    fn run(&self, measure: &Measure, trial: &Trial, seed: u64) -> Result<Sample> {
        let (variant, shape) = (&trial.variant, measure.link.map(|link| link.shape(seed)));
        self.programs.around(&trial.inputs(), || {
            let testbed = Testbed::open(self.bench, self.place, variant, variant.id, shape)?;
            let mut sample = trial.load.run(&testbed, variant, measure.length)?;
            if let Some(how) = testbed.link_shortfall()? {
                let reason = format!("the link's emulator was the limit: {how}");
                sample.flag.get_or_insert(RunFlag::Shortfall(reason));
            }
            Ok(sample)
        })
    }

    fn run_all(&self, measure: &Measure, trials: &[&Trial], seed: u64) -> Result<Vec<Sample>> {
        thread::scope(|scope| {
            let start = |trial| scope.spawn(move || self.run(measure, trial, seed));
            let threads = Vec::from_iter(trials.iter().copied().map(start));
            let samples = threads.into_iter().map(|thread| thread.join());
            samples
                .map(|it| it.expect("a run does not panic"))
                .collect()
        })
    }
}
