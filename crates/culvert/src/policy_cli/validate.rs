//! `culvert policy validate`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use culvert_control::{check_policy_files, read_routes};
use culvert_mesh::service_entry::{self, PolicyFile};
use culvert_policy::HAS_TARGETS;

use super::configured::Configured;
use super::mesh_args::MeshArgs;
use super::stdio::{count, note, print, read_policies};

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
    let configured = (args.config.as_ref()).map(|path| Configured::read(path, &args.mesh));
    let (files, options, proxy) = match configured.transpose()? {
        Some(it) => (it.policies(&args.paths)?, it.options, Some(it.proxy)),
        None => (read_policies(&args.paths)?, args.mesh.options(), None),
    };
    let (mut found, resources) = service_entry::validate(&files, &options);
    let (resources, file_count) = (count(resources, "resource"), count(files.len(), "file"));
    if let (0, Some(proxy)) = (found.errors(), &proxy) {
        let files = Vec::from_iter(files.into_iter().map(PolicyFile::new));
        let outcome = check_policy_files(&files, &options, &proxy.source, proxy.egress.as_ref());
        found.append(&outcome.unwrap_or_else(|errors| errors));
        if proxy.is_gateway {
            let namespace = options.default_namespace.as_deref().unwrap_or_default();
            let all = std::mem::replace(
                &mut found,
                read_routes(&files, namespace).err().unwrap_or_default(),
            );
            let others = all.iter().filter(|it| it.message != HAS_TARGETS);
            others.for_each(|it| found.push(it.clone()));
        }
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
