//! This machine as the backend that runs a study.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::thread;

use anyhow::Result;

use super::programs::Programs;
use super::{LinkSpec, Place, Testbed};
use crate::bench::Bench;
use crate::environment::{Environment, Program};
use crate::load::{RunFlag, Sample};
use crate::plane::Variant;
use crate::proof;
use crate::runner::Backend;
use crate::study::{Measure, Study, Trial};

pub(crate) struct Machine<'a> {
    bench: &'a Bench,
    place: Place,
    programs: Programs<'a>,
}

impl<'a> Machine<'a> {
    pub(crate) fn new(bench: &'a Bench, place: Place) -> Self {
        Self {
            bench,
            place,
            programs: Programs::note(&bench.tools),
        }
    }
}

impl Backend for Machine<'_> {
    fn describe(&self, study: &Study, environment: &mut Environment) -> Result<()> {
        for tool in BTreeSet::from_iter(study.trials().flat_map(|(_, trial)| trial.tools())) {
            if let Ok(path) = self.bench.tools.find(tool) {
                let program = Program {
                    version: self.bench.version(tool)?,
                    modified: path.metadata()?.mtime(),
                    path: path.display().to_string(),
                };
                environment.programs.insert(tool.name().to_owned(), program);
            }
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
        self.programs.around(&variant.tools(), || {
            proof::prove(self.bench, self.place, variant, with_large_transfer)
        })
    }

    fn prove_link(&self, link: LinkSpec) -> Result<Vec<String>> {
        proof::link::prove(link)
    }

    fn run(&self, measure: &Measure, trial: &Trial, seed: u64) -> Result<Sample> {
        let (variant, shape) = (&trial.variant, measure.link.map(|link| link.shape(seed)));
        self.programs.around(&trial.tools(), || {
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
