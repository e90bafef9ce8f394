//! `culvert ca`: a certificate authority for development and tests.

mod files;

use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Subcommand;
use culvert_control::ca_service::CaService;
use culvert_identity::{CHAIN_FILE, Ca, KEY_FILE, ROOTS_FILE, SpiffeId, Validity};

use self::files::NewFile;
use crate::config::Env;
use crate::log;
use crate::process::{MainThread, Signals};

const ROOT_KEY_FILE: &str = "root-key.pem";

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  culvert ca init --ca-dir ca
  culvert ca issue --ca-dir ca --identity spiffe://cluster.local/ns/default/sa/web --out certs/web")]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a root certificate and its key
    #[command(after_help = "Example:\n  culvert ca init --ca-dir ca")]
    Init {
        /// The folder for root-cert.pem and root-key.pem
        #[arg(long, value_name = "DIR")]
        ca_dir: PathBuf,
        /// How long the root is valid
        #[arg(long, value_name = "DURATION", default_value = "3650d", value_parser = lifetime)]
        ttl: Duration,
        /// Replace an existing root
        #[arg(long)]
        force: bool,
    },
    /// Make a workload's certificate folder, for `culvert proxy --cert-dir`
    #[command(after_help = "\
Example:
  culvert ca issue --ca-dir ca --identity spiffe://cluster.local/ns/default/sa/web --out certs/web")]
    Issue {
        /// The folder that `culvert ca init` wrote
        #[arg(long, value_name = "DIR")]
        ca_dir: PathBuf,
        /// spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/SERVICE-ACCOUNT
        #[arg(long, value_name = "SPIFFE_ID", value_parser = SpiffeId::from_uri_or_principal)]
        identity: SpiffeId,
        /// The folder for cert-chain.pem, key.pem and root-cert.pem
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// How long the certificate is valid
        #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = lifetime)]
        ttl: Duration,
        /// Replace existing files
        #[arg(long)]
        force: bool,
    },
    /// Answer Istio's certificate API on loopback, giving any caller any identity
    #[command(after_help = "\
Example:
  culvert ca serve --ca-dir ca
  CA_ADDRESS=https://localhost:15012 CA_ROOT_CA=ca/root-cert.pem XDS_ADDRESS= ... ztunnel")]
    Serve {
        /// The folder that `culvert ca init` wrote
        #[arg(long, value_name = "DIR")]
        ca_dir: PathBuf,
        /// A loopback address; port 0 picks a free one
        #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:15012")]
        listen: SocketAddr,
    },
}

pub(crate) fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Init { ca_dir, ttl, force } => {
            let ca = Ca::generate(Validity::starting_now(ttl))?;
            let key = ca.key_pem();
            let new = [
                NewFile::secret(ROOT_KEY_FILE, &key),
                NewFile::public(ROOTS_FILE, ca.root_pem()),
            ];
            files::write_all(&ca_dir, &new, force)?;
            let _ = writeln!(
                io::stdout(),
                "Wrote a root certificate and its key to {}",
                ca_dir.display()
            );
        }
        Command::Issue {
            ca_dir,
            identity,
            out,
            ttl,
            force,
        } => {
            let ca = load(&ca_dir)?;
            let issued = ca.issue(&identity, Validity::starting_now(ttl))?;
            let new = [
                NewFile::secret(KEY_FILE, &issued.key),
                NewFile::public(CHAIN_FILE, &issued.certificate),
                NewFile::public(ROOTS_FILE, ca.root_pem()),
            ];
            files::write_all(&out, &new, force)?;
            let _ = writeln!(
                io::stdout(),
                "Wrote a certificate for {identity} to {}",
                out.display()
            );
        }
        Command::Serve { ca_dir, listen } => {
            let _log = log::init(&Env::new(std::env::vars_os()))?;
            MainThread::new()?.run(serve(load(&ca_dir)?, listen))?;
        }
    }
    Ok(())
}

async fn serve(ca: Ca, address: SocketAddr) -> Result<()> {
    let mut signals = Signals::new()?;
    let service = CaService::bind(ca, address).await?;
    log::listening("ca", service.address());
    tokio::spawn(service.run());
    signals.next().await;
    Ok(())
}

fn load(dir: &Path) -> Result<Ca> {
    let read = |name| {
        let path = dir.join(name);
        fs::read(&path).with_context(|| {
            format!(
                "cannot read {} (`culvert ca init` makes a root)",
                path.display()
            )
        })
    };
    Ca::from_pem(&read(ROOTS_FILE)?, &read(ROOT_KEY_FILE)?).with_context(|| {
        format!(
            "cannot use {ROOTS_FILE} and {ROOT_KEY_FILE} in {}",
            dir.display()
        )
    })
}

fn lifetime(text: &str) -> Result<Duration, String> {
    match crate::duration::parse(text)? {
        short if short.as_secs() == 0 => Err("give one second or more".to_owned()),
        lifetime => Ok(lifetime),
    }
}
