//! A cluster as the backend that runs a study.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::agent::Description;
use super::deployment::Deployment;
use super::discovery::ClusterInfo;
use super::flags::StudyFlags;
use super::kubectl::Kubectl;
use super::manifests::{self, Manifests};
use super::namespaces::Namespaces;
use super::pods::{self, Pod};
use super::{probe, proof, run};
use crate::bench::Bench;
use crate::environment::{Environment, Program};
use crate::load::Sample;
use crate::place::Side;
use crate::plane::{Plane, Tunnel, Variant};
use crate::progress::say;
use crate::runner::Backend;
use crate::study::{Measure, Study, Trial};
use crate::tools::Tool;

/// Starting pods takes far longer than a run, so this many variants' pods stay, idle, between runs.
const MAX_DEPLOYMENTS: usize = 20;

pub(crate) struct Cluster<'a> {
    bench: &'a Bench,
    flags: &'a StudyFlags,
    cluster_info: &'a ClusterInfo,
    namespaces: Namespaces,
    /// One for each node in `cluster_info`.
    descriptions: Vec<Description>,
    /// The images that the study uses, by the name of their program.
    images: BTreeMap<String, Program>,
    /// By the variant's id, the least recently used first.
    deployments: RefCell<VecDeque<(&'static str, Rc<Deployment>)>>,
}

impl StudyFlags {
    /// What the cluster has, if one is named.
    pub(crate) fn cluster_info(&self) -> Result<Option<ClusterInfo>> {
        Ok(match &self.common.context {
            _ if self.common.dry_run => Some(ClusterInfo::placeholder(&self.nodes)),
            Some(context) => Some(ClusterInfo::discover(&Kubectl::new(context)?, &self.nodes)?),
            None => None,
        })
    }
}

impl<'a> Cluster<'a> {
    /// Tries a pod on each node, so that a cluster that cannot have them says so at once.
    pub(crate) fn open(
        bench: &'a Bench,
        flags: &'a StudyFlags,
        cluster_info: &'a ClusterInfo,
        study: &Study,
    ) -> Result<Self> {
        let namespaces = Namespaces::new(Kubectl::new(&cluster_info.context)?, &flags.common);
        let names = Vec::from_iter(cluster_info.nodes.iter().map(|node| node.name.as_str()));
        say(&format!("Trying a pod on {}", names.join(" and ")));
        let namespace = namespaces.open(manifests::no_mesh(), |name| {
            Ok(probe::pods(flags, cluster_info, study, name))
        })?;
        let all = namespaces.wait(&namespace, names.len(), pods::is_running)?;
        let describe = |index| {
            let arguments = ["describe", "--tunnels"];
            let arguments = &arguments[..=usize::from(probe::tries_tunnels(study))];
            let description: Description =
                Pod::named(&all, &format!("scout-{index}"))?.ask(&namespaces.kubectl, arguments)?;
            ensure!(
                description.version == env!("CARGO_PKG_VERSION"),
                "the image {} has meshbench {}, which is not this version; give its --tag",
                flags.common.image("meshbench"),
                description.version
            );
            Ok(description)
        };
        let descriptions = (0..names.len()).map(describe).collect::<Result<_>>()?;
        namespaces.close(&namespace)?;
        Ok(Self {
            bench,
            flags,
            cluster_info,
            namespaces,
            descriptions,
            images: probe::images(&all),
            deployments: RefCell::default(),
        })
    }

    fn mtu(&self) -> u32 {
        self.descriptions
            .iter()
            .map(|it| it.mtu)
            .min()
            .unwrap_or_default()
    }

    fn manifests<'b>(&'b self, variant: &'b Variant) -> Manifests<'b> {
        Manifests {
            flags: self.flags,
            cluster_info: self.cluster_info,
            variant,
        }
    }

    /// Starts the variant's pods, proves that they carry its traffic, and says what was seen.
    fn deploy(&self, variant: &Variant) -> Result<(Rc<Deployment>, Vec<String>)> {
        let mut deployments = self.deployments.borrow_mut();
        if deployments.len() == MAX_DEPLOYMENTS
            && let Some((_, oldest)) = deployments.pop_front()
        {
            self.namespaces.close(&oldest.namespace)?;
        }
        let manifests = self.manifests(variant);
        let deployment = Rc::new(Deployment::start(
            self.bench,
            &self.namespaces,
            self.mtu(),
            manifests,
            variant.id,
        )?);
        let seen = proof::carries(&self.namespaces.kubectl, manifests, &deployment);
        if seen.is_err() {
            deployment.check(&self.namespaces.kubectl)?;
        }
        let seen = seen?;
        deployments.push_back((variant.id, deployment.clone()));
        Ok((deployment, seen))
    }

    /// Proves that a copy of the variant with a denying rule refuses the client, if it can have such a rule.
    fn refuse(&self, variant: &Variant) -> Result<Option<String>> {
        let Some((plane, case)) = variant.plane.refusing() else {
            return Ok(None);
        };
        let denying = Variant {
            plane,
            clients: 1,
            ..variant.clone()
        };
        let manifests = self.manifests(&denying);
        let deployment = Deployment::start(
            self.bench,
            &self.namespaces,
            self.mtu(),
            manifests,
            &format!("{}/refusal", variant.id),
        )?;
        let seen = proof::refuses(&self.namespaces.kubectl, manifests, &deployment, case)?;
        // A proxy that had crashed would refuse too.
        deployment.check(&self.namespaces.kubectl)?;
        self.namespaces.close(&deployment.namespace)?;
        Ok(Some(seen))
    }
}

impl Backend for Cluster<'_> {
    fn describe(&self, _: &Study, environment: &mut Environment) -> Result<()> {
        let distinct = |each: BTreeSet<&str>| Vec::from_iter(each).join(" and ");
        let nodes = &self.cluster_info.nodes;
        environment.kernel = distinct(nodes.iter().map(|it| it.kernel.as_str()).collect());
        environment.cpu = distinct(self.descriptions.iter().map(|it| it.cpu.as_str()).collect());
        environment.cores = nodes.iter().map(|it| it.cores).min().unwrap_or_default();
        environment.debug_build = self.descriptions.iter().any(|it| it.debug_build);
        environment.cluster = Some(self.cluster_info.clone());
        environment.programs.extend(self.images.clone());
        if let Some(proxy) = &self.cluster_info.ambient {
            let image = probe::image(&proxy.image, &proxy.image_id);
            environment.programs.insert("node-proxy".to_owned(), image);
        }
        Ok(())
    }

    fn check(&self, trial: &Trial) -> Result<()> {
        let manifests = self.manifests(&trial.variant);
        let nodes = self.cluster_info.nodes.iter().zip(&self.descriptions);
        let has_neither = |it: &Description| it.no_wireguard.is_some() && it.no_ipsec.is_some();
        // A CNI that claims to encrypt is put to the proof, whatever the kernel says.
        if trial.variant.plane == Plane::Tunnel(Tunnel::Cni)
            && self.cluster_info.cni_encryption.is_none()
            && let Some((node, _)) = nodes.clone().find(|(_, it)| has_neither(it))
        {
            bail!(
                "the kernel of {} has neither WireGuard nor ESP, so Cilium, Calico and kindnet cannot encrypt there",
                node.name
            );
        }
        manifests.check(trial.load)?;
        if manifests.sidecar(Side::Server).is_some() {
            // It issues the sidecars' certificates.
            self.bench.tools.find(Tool::Culvert)?;
        }
        for (node, description) in nodes.take(1 + usize::from(trial.variant.across_nodes)) {
            if let (Some(tunnel @ Tunnel::Wireguard), Some(refusal), _)
            | (Some(tunnel @ Tunnel::Ipsec), _, Some(refusal)) = (
                manifests.tunnel(),
                &description.no_wireguard,
                &description.no_ipsec,
            ) {
                bail!(tunnel.unsupported(&format!("the kernel of {}", node.name), refusal));
            }
        }
        Ok(())
    }

    fn check_interoperation(&self, _: &Variant) -> Result<()> {
        bail!("two different proxies are paired only on one machine")
    }

    fn prove(&self, variant: &Variant, _: bool) -> Result<Vec<String>> {
        let (_, mut seen) = self.deploy(variant)?;
        seen.extend(self.refuse(variant)?);
        Ok(seen)
    }

    fn run(&self, measure: &Measure, trial: &Trial, _: u64) -> Result<Sample> {
        let kept = {
            let mut all = self.deployments.borrow_mut();
            let kept = all
                .iter()
                .position(|(id, _)| *id == trial.variant.id)
                .and_then(|at| all.remove(at));
            all.extend(kept.clone());
            kept
        };
        let deployment = match kept {
            Some((_, deployment)) => deployment,
            None => {
                let (deployment, _) = self.deploy(&trial.variant)?;
                // Policies take time to reach an installed mesh. A later one's arrival shows that they have.
                if self.manifests(&trial.variant).installed().is_some() {
                    self.refuse(&trial.variant)?;
                }
                deployment
            }
        };
        self.namespaces.settle()?;
        let sample = run::run(&self.namespaces.kubectl, &deployment, measure, trial.load);
        if !sample.as_ref().is_ok_and(|sample| sample.flag.is_none()) {
            // A crash explains whatever else went wrong.
            deployment.check(&self.namespaces.kubectl)?;
        }
        sample
    }
}
