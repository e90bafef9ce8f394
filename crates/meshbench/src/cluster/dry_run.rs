//! `--dry-run`: the objects that a study would create.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::Result;

use super::api::yaml;
use super::discovery::ClusterInfo;
use super::flags::StudyFlags;
use super::manifests::{self, Manifests};
use super::{namespaces, probe};
use crate::plane::{Issuer, Plane, Tunnel};
use crate::study::{Study, Trial};

/// What the study would create in a cluster that had every mesh.
pub(crate) fn dry_run(
    flags: &StudyFlags,
    cluster_info: &ClusterInfo,
    study: &Study,
) -> Result<String> {
    let namespace =
        |name, mesh_labels| namespaces::namespace(&flags.common, "RUN", name, mesh_labels);
    let first = "meshbench-RUN-1";
    let objects = [
        namespace(first, manifests::no_mesh())?,
        probe::pods(flags, cluster_info, study, first),
    ];
    let mut text = format!("# A look at the nodes\n{}", yaml(&objects.concat())?);
    // Only the CNI's own variant assumes that it encrypts, as that also moves the baseline.
    let encrypting = ClusterInfo {
        cni_encryption: Some(String::new()),
        ..cluster_info.clone()
    };
    let (mut shown, issuer) = (BTreeSet::new(), Issuer::default());
    for (_, Trial { variant, load, .. }) in study.trials() {
        let cluster_info = if variant.plane == Plane::Tunnel(Tunnel::Cni) {
            &encrypting
        } else {
            cluster_info
        };
        let manifests = Manifests {
            flags,
            cluster_info,
            variant,
        };
        if !shown.insert(variant.id) {
            continue;
        }
        if let Err(reason) = manifests.check(*load) {
            text += &format!("# {}, not run: {reason}\n", variant.label);
            continue;
        }
        let name = format!("meshbench-RUN-{}", shown.len() + 1);
        let objects = [
            namespaces::namespace(&flags.common, "RUN", &name, manifests.mesh_labels())?,
            manifests.objects(&name),
            manifests.policies(&issuer, &name, Ipv4Addr::new(192, 0, 2, 1))?,
        ];
        text += &format!("# {}\n{}", variant.label, yaml(&objects.concat())?);
    }
    Ok(text)
}
