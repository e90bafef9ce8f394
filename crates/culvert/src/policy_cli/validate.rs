//! `culvert policy validate`.

use std::path::PathBuf;
use std::process::ExitCode;

use culvert_policy::Resources;

use super::{MeshArgs, count, note, print, read_policies};

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(super) struct Args {
    /// Files or folders of Istio resources, checked as one set; - is standard input
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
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
  helm template ./chart | culvert policy validate --namespace shop --strict -";

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let files = read_policies(&args.paths)?;
    let (found, resources) = Resources::validate(&files, &args.mesh.options());
    if !found.is_empty() {
        note(format_args!("{found}\n"));
    }
    print(|out| {
        let (resources, files) = (count(resources, "resource"), count(files.len(), "file"));
        let (errors, warnings) = (
            count(found.errors(), "error"),
            count(found.warnings(), "warning"),
        );
        writeln!(out, "{resources} in {files}: {errors}, {warnings}")
    })?;
    let is_valid = found.errors() == 0 && !(args.strict && found.warnings() > 0);
    Ok(if is_valid {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
