//! This machine as the backend that runs a study.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::programs::Programs;
use super::{Place, Testbed};
use crate::bench::Bench;
use crate::environment::{Environment, Program};
use crate::load::Sample;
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

    fn run(&self, measure: &Measure, trial: &Trial) -> Result<Sample> {
        self.programs.around(&trial.tools(), || {
            let testbed = Testbed::open(self.bench, self.place, &trial.variant, trial.variant.id)?;
            trial.load.run(&testbed, &trial.variant, measure.length)
        })
    }
}
