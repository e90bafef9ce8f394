//! `culvert policy check`: builds the engine that a proxy would, for either form of the command.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use culvert_control::check_policy_files;
use culvert_mesh::service_entry::{PolicyFile, ServiceEntry};
use culvert_policy::{Engine, KeySet, KeyStore, Options, Resources, Workload, cases};
use culvert_yaml::File;

use super::configured::Configured;
use super::mesh_args::{MeshArgs, namespace};
use super::stdio::{count, note, read_file, read_policies};
use super::{batch, single};
use crate::config::strictness::{self, Network, Principal};
use crate::config::{Env, ExposedPorts};

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
#[command(mut_arg("port", |port| port.required_unless_present("requests")))]
#[command(group = clap::ArgGroup::new("callee").args(["namespace", "workload", "config"]).required(true).multiple(true))]
pub(super) struct Args {
    /// A file or folder of Istio resources; - is standard input. May be repeated
    #[arg(long, value_name = "PATH", required_unless_present = "config")]
    policies: Vec<PathBuf>,
    /// The configuration of the proxy that is called. It gives the workload and the settings, and the policies unless --policies does
    #[arg(long, value_name = "FILE", conflicts_with_all = [
        "workload", "labels", "tcp_ports", "trusted_proxies", "trusted_proxy_principals",
        "root_namespace", "path_normalization",
    ])]
    config: Option<PathBuf>,
    /// A JSON or YAML file with the `namespace` and `labels` of the workload that is called
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// In place of --workload: a label of a workload in --namespace. May be repeated
    #[arg(
        long = "label",
        short = 'l',
        value_name = "KEY=VALUE",
        value_delimiter = ','
    )]
    #[arg(value_parser = label, conflicts_with = "workload")]
    labels: Vec<(String, String)>,
    /// In place of --workload: a port that is declared TCP. May be repeated
    #[arg(
        long = "tcp-port",
        value_name = "PORT",
        value_delimiter = ',',
        conflicts_with = "workload"
    )]
    tcp_ports: Vec<u16>,
    /// Believe the x-forwarded-for of plaintext callers in this range. May be repeated
    #[arg(long = "trusted-proxy", value_name = "CIDR", value_delimiter = ',')]
    trusted_proxies: Option<Vec<Network>>,
    /// Of mesh callers, believe the x-forwarded-for of these alone. May be repeated
    #[arg(
        long = "trusted-proxy-principal",
        value_name = "IDENTITY",
        value_delimiter = ','
    )]
    trusted_proxy_principals: Option<Vec<Principal>>,
    /// Use a file in place of the keys at a jwksUri, or those of an issuer without one. May be repeated
    #[arg(long, value_name = "URL=FILE", value_parser = key_file)]
    jwks: Vec<(String, PathBuf)>,
    /// Fetch no keys; tokens that need them are refused
    #[arg(long)]
    offline: bool,
    /// Take it that the provider of a CUSTOM policy allows each request; none is ever asked
    #[arg(long)]
    provider_allows: bool,
    /// Check tokens as at this time, such as 2030-01-01T00:00:00Z
    #[arg(long, value_name = "TIME")]
    now: Option<jiff::Timestamp>,
    #[command(flatten)]
    batch: batch::Args,
    #[command(flatten)]
    single: single::Args,
    #[command(flatten)]
    mesh: MeshArgs,
}

const EXAMPLE: &str = "\
Exits with 1 if a decision is not the expected one, with 2 if the check cannot be made, and otherwise with 0.
CULVERT_STRICTNESS=istio gives Istio's exact verdicts, as it does in the proxy.

Examples:
  culvert policy check --config server.yaml --principal cluster.local/ns/shop/sa/web --port 80 --path /orders
  culvert policy check --policies policies/ --namespace foo --label app=httpbin \\
      --principal cluster.local/ns/shop/sa/web --port 8080 --method POST --path /orders
  culvert policy check --policies policies/ --workload workload.json \\
      --requests requests.jsonl --decisions expected.jsonl";

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let inputs = args
        .policies
        .iter()
        .chain(&args.workload)
        .chain(args.batch.inputs());
    if inputs.filter(|path| path.as_os_str() == "-").count() > 1 {
        bail!("only one input can be `-`; put the others in files");
    }
    let configured = (args.config.as_ref()).map(|path| Configured::read(path, &args.mesh));
    let ((workload, files, options), exposed) = match configured.transpose()? {
        Some(it) => (from_config(&it, args)?, it.proxy.exposed_ports),
        None => (from_flags(args)?, ExposedPorts::default()),
    };
    if let Some(port) = args.single.port {
        (exposed.check(port, args.single.principal.is_none())).map_err(anyhow::Error::msg)?;
    }
    let engine = Engine::compile(&resources(&files, &options, &workload)?, &[], &workload);
    let mut engine = engine.with_keys(&keys(args, &engine)?);
    if args.provider_allows {
        engine = engine.assuming_provider_allows();
    }
    let now = args
        .now
        .map_or_else(|| Ok(SystemTime::now()), SystemTime::try_from)
        .context("--now is out of range")?;

    let is_as_expected = match &args.batch.requests {
        Some(requests) => batch::run(requests, &args.batch, (&engine, &exposed), now)?,
        None => single::run(&args.single, &engine, now)?,
    };
    Ok(if is_as_expected {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn from_flags(args: &Args) -> anyhow::Result<(Workload, Vec<File>, Options)> {
    let workload = match &args.workload {
        Some(path) => {
            let file = read_file(path)?;
            let workload = cases::read_workload(&file)?;
            namespace(&workload.namespace).map_err(|problem| file.error(problem))?;
            workload
        }
        None => Workload {
            namespace: args.mesh.namespace.clone().unwrap_or_default(),
            labels: args.labels.iter().cloned().collect(),
            tcp_ports: args.tcp_ports.iter().copied().collect(),
            ..Workload::default()
        },
    };
    let mut options = args.mesh.options();
    (options.strictness, options.trusted_proxies) = strictness::resolve(
        args.trusted_proxies.as_deref(),
        args.trusted_proxy_principals.as_deref(),
        &Env::new(std::env::vars_os()),
    )?;
    // As in the proxy, a resource that names no namespace is in the workload's.
    options
        .default_namespace
        .get_or_insert_with(|| workload.namespace.clone());
    Ok((workload, read_policies(&args.policies)?, options))
}

/// Gives no verdict where the proxy would not start.
fn from_config(
    configured: &Configured,
    args: &Args,
) -> anyhow::Result<(Workload, Vec<File>, Options)> {
    let (proxy, options) = (&configured.proxy, &configured.options);
    ensure!(
        !proxy.is_gateway,
        "a gateway's policies depend on the host that is called; ask it with `culvert policy explain`"
    );
    let files = configured.policies(&args.policies)?;
    let parsed = Vec::from_iter(files.iter().cloned().map(PolicyFile::new));
    check_policy_files(&parsed, options, &proxy.source, proxy.egress.as_ref())?;
    let workload = Workload {
        namespace: configured.namespace.clone(),
        labels: proxy.source.labels.clone(),
        tcp_ports: proxy.source.tcp_ports.clone(),
        ..Workload::default()
    };
    Ok((workload, files, options.clone()))
}

fn resources(files: &[File], options: &Options, workload: &Workload) -> anyhow::Result<Resources> {
    let (resources, _) = Resources::parse_with::<ServiceEntry>(files, options)?;
    resources.require_content()?;
    if resources.is_empty() {
        note("warning: no Istio security resource was found, so everything is allowed");
    } else if !resources.warnings().is_empty() {
        let warnings = count(resources.warnings().warnings(), "warning");
        note(format_args!(
            "note: the policies have {warnings}; see `culvert policy validate`"
        ));
    }
    if let Some(miss) = resources.miss(workload) {
        note(format_args!("warning: {miss}"));
    }
    Ok(resources)
}

fn keys(args: &Args, engine: &Engine) -> anyhow::Result<KeyStore> {
    let mut wanted = engine.remote_keys();
    let mut store = KeyStore::new();
    for (url, path) in &args.jwks {
        let keys = KeySet::parse(read_file(path)?.text()?.as_bytes());
        let keys = Arc::new(keys.with_context(|| format!("{} is not a key set", path.display()))?);
        let before = store.len();
        let named = wanted.extract_if(.., |remote| remote.source.to_string() == *url);
        store.extend(named.map(|remote| (remote.source, keys.clone())));
        if store.len() == before {
            bail!(
                "no JWT rule of this workload gets its keys from {url}; give --jwks a rule's jwksUri, or its issuer if it has none"
            );
        }
    }
    if !args.offline && !wanted.is_empty() {
        let (fetched, failures) =
            culvert_control::jwks::fetch_once(&wanted).context("cannot fetch keys")?;
        for failure in failures {
            note(format_args!(
                "warning: {failure}; its tokens are refused unless --jwks gives its keys"
            ));
        }
        store.extend(fetched);
    }
    Ok(store)
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it like app=httpbin")?;
    Ok((key.into(), value.into()))
}

/// A URL's query may hold `=` too, so the last one divides.
fn key_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (url, path) = text
        .rsplit_once('=')
        .ok_or("write it like https://login.example.com/keys=keys.json")?;
    Ok((url.into(), path.into()))
}
