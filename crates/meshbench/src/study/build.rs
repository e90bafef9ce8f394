//! Building the study that a [`Plan`] describes.

use anyhow::{Result, bail, ensure};
use culvert_yaml::File;

use super::plan::{Plan, Source, Target};
use super::{Study, efficiency, file, network, quick, upgrade};
use crate::load::Load;
use crate::place::{LinkSpec, Place};
use crate::tools::Tool;

impl Plan {
    pub(crate) fn study(&self) -> Result<Study> {
        let mut study = match &self.source {
            Source::File { name, text } => Study {
                file: Some(text.clone()),
                ..file::read(&File::new(name, text.as_str()), self)?
            },
            Source::Network if self.link != LinkSpec::default() => {
                bail!("`network` sets its own links; choose among them with --measures")
            }
            Source::Network => network::study(self),
            Source::Upgrade => upgrade::study(self),
            _ if self.full => {
                bail!("this study has one length; in place of --full, give --duration")
            }
            Source::Quick => quick::study(self.revision),
            Source::Efficiency => efficiency::study(self.revision),
        };
        if !self.measures.is_empty() {
            study.select(&self.measures)?;
        }
        if !self.variants.is_empty() {
            study.select_variants(&self.variants)?;
        }
        ensure!(
            self.target == Target::Echo
                || (study.trials()).any(|(_, trial)| trial.inputs().contains(&Tool::Mongod.into())),
            "--target: none of these measures has a load of `kind: tls`"
        );
        ensure!(
            self.fleet.is_none() || study.measures.iter().any(|it| it.fleet.is_some()),
            "--fleet: none of these measures projects a fleet"
        );
        if self.cluster.is_some() {
            study.place = Place::Kubernetes;
        }
        study.rounds = self.rounds.unwrap_or(study.rounds);
        for measure in &mut study.measures {
            measure.length = self.duration.unwrap_or(measure.length);
            measure.fleet = measure.fleet.map(|pods| self.fleet.unwrap_or(pods));
            if measure.trials.iter().any(|it| it.load != Load::Decision) {
                measure.link = self.link.over(measure.link);
            }
            // Joined reports tell measures apart by their descriptions.
            if let Some(link) = measure.link.filter(|link| *link != LinkSpec::default()) {
                measure.description =
                    format!("{} The link has {link}.", measure.description).leak();
            }
        }
        ensure!(
            self.link == LinkSpec::default() || study.measures.iter().any(|it| it.link.is_some()),
            "none of these measures sends anything over a link"
        );
        Ok(study)
    }
}
