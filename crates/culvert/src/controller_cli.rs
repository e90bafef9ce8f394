//! `culvert controller`: gives waypoints their rights in the Kubernetes API.

use anyhow::Result;
use culvert_control::kube::bind_waypoints;
use tracing::info;

use crate::config::{Env, kube};
use crate::log;
use crate::process::{MainThread, Signals};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  culvert controller --role culvert-waypoint --namespace istio-system")]
pub(crate) struct Args {
    /// The ClusterRole to bind, and the name of each RoleBinding
    #[arg(long, value_name = "NAME")]
    role: String,
    /// A namespace that every waypoint reads, such as istiod's; may be repeated
    #[arg(long = "namespace", value_name = "NAME", required = true)]
    namespaces: Vec<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (main_thread, env) = (MainThread::new()?, Env::new(std::env::vars_os()));
    let (_filter, _flush) = log::init(&env)?;
    let source = kube::api_server(&env, "the controller")?;
    main_thread.run(async {
        let mut signals = Signals::new()?;
        info!(target: "startup", version = env!("CARGO_PKG_VERSION"), role = args.role, "ready");
        tokio::select! {
            never = bind_waypoints(source, &args.role, &args.namespaces) => match never {},
            () = signals.next() => Ok(()),
        }
    })
}
