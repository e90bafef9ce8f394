//! `culvert policy validate`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use culvert_control::check_policy_files;
use culvert_mesh::service_entry::{self, PolicyFile};
use culvert_policy::Options;

use super::mesh_args::MeshArgs;
use super::stdio::{count, note, print, read_policies};
use crate::config::{Env, PolicySettings};

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(super) struct Args {
    /// Files or folders of Istio resources, checked as one set; - is standard input
    #[arg(value_name = "PATH", required_unless_present = "config")]
    paths: Vec<PathBuf>,
    /// Check them for the proxy that has this configuration; without a PATH, check its `policies`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["root_namespace", "path_normalization"])]
    config: Option<PathBuf>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    mesh: MeshArgs,
}

const EXAMPLE: &str = "\
Exits with 0 if the files are valid, even with warnings, and with 1 if they are not.

Examples:
  culvert policy validate policies/
  culvert policy validate --config culvert.yaml --namespace shop
  helm template ./chart | culvert policy validate --namespace shop --strict -";

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let (proxy, options) = match &args.config {
        Some(path) => configured(path, args).map(|(proxy, options)| (Some(proxy), options))?,
        None => (None, args.mesh.options()),
    };
    let files = match (&args.paths[..], &proxy) {
        ([], Some(proxy)) => {
            let path = proxy.source.path.as_ref();
            read_policies(&[path.context("the configuration has no `policies`; give a PATH")?])?
        }
        (paths, _) => read_policies(paths)?,
    };
    let (mut found, resources) = service_entry::validate(&files, &options);
    let (resources, file_count) = (count(resources, "resource"), count(files.len(), "file"));
    if let (0, Some(proxy)) = (found.errors(), &proxy) {
        let files = Vec::from_iter(files.into_iter().map(PolicyFile::new));
        let outcome = check_policy_files(&files, &options, &proxy.source, proxy.egress.as_ref());
        found.append(&outcome.unwrap_or_else(|errors| errors));
    }

    if !found.is_empty() {
        note(format_args!("{found}\n"));
    }
    print(|out| {
        let (errors, warnings) = (
            count(found.errors(), "error"),
            count(found.warnings(), "warning"),
        );
        writeln!(out, "{resources} in {file_count}: {errors}, {warnings}")
    })?;
    let is_valid = found.errors() == 0 && !(args.strict && found.warnings() > 0);
    Ok(if is_valid {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn configured(path: &Path, args: &Args) -> Result<(PolicySettings, Options)> {
    let proxy = PolicySettings::read(path, &Env::new(std::env::vars_os()))?;
    let given = args.mesh.namespace.as_ref();
    let namespace = (proxy.namespace.as_ref().or(given))
        .context("the configuration has no workload.namespace; give --namespace")?;
    ensure!(
        given.is_none_or(|given| given == namespace),
        "the configuration's workload.namespace is {namespace:?}; leave out --namespace"
    );
    let options = proxy.source.options(namespace, &args.mesh.trust_domain);
    Ok((proxy, options))
}
