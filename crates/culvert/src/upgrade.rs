//! SIGUSR2: starts the program again, and has that process take this one's place.

use std::pin::pin;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, mem};

use anyhow::{Result, ensure};
use culvert_handover::{Parent, notify_systemd};
use culvert_proxy::Handover;
use tokio::signal::unix::Signal;
use tokio::time::sleep;
use tracing::{error, info, warn};

use crate::config::Plan;
use crate::readiness::{Phase, Readiness};

/// Takes over from `parent`, if there is one. Resolves once a successor has taken over in turn.
pub(crate) async fn follow(
    plan: &Plan,
    parent: Option<Parent>,
    handover: &mut Handover,
    mut requests: Signal,
    readiness: &Readiness,
) -> Result<()> {
    // Only a predecessor and systemd wait for this.
    let is_awaited = parent.is_some() || env::var_os("NOTIFY_SOCKET").is_some();
    while is_awaited && readiness.phase() != Phase::Ready {
        sleep(Duration::from_millis(10)).await;
    }
    let mut is_requested = false;
    match parent {
        Some(parent) => {
            let mut replaced = pin!(handover.replace(parent));
            loop {
                tokio::select! {
                    biased;
                    outcome = &mut replaced => break outcome?,
                    Some(()) = requests.recv() => is_requested = true,
                }
                info!(target: "handover", "the upgrade waits until the previous process has exited");
            }
        }
        None => notify("READY=1"),
    }
    loop {
        if !mem::take(&mut is_requested) {
            requests.recv().await;
        }
        match start_successor(plan, handover).await {
            Ok(pid) => {
                notify(&format!("MAINPID={pid}"));
                info!(target: "handover", pid, "the successor has taken over");
                return Ok(());
            }
            Err(error) => {
                error!(target: "handover", error = format!("{error:#}"), "the upgrade failed, and this process serves on")
            }
        }
    }
}

async fn start_successor(plan: &Plan, handover: &mut Handover) -> Result<u32> {
    ensure!(plan.hands_over, "CULVERT_HANDOVER is false");
    ensure!(
        plan.agent.is_none(),
        "a node proxy hands over on SIGTERM, to the pod that replaces it"
    );
    ensure!(
        process::id() != 1,
        "this is the container's first process, whose exit would end its successor"
    );
    // The name that it was run by, since a link may lead to another file by now.
    let mut words = env::args_os();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    handover.start_successor(command).await
}

fn notify(state: &str) {
    if let Some(Err(error)) = env::var_os("NOTIFY_SOCKET").map(|it| notify_systemd(&it, state)) {
        warn!(target: "handover", %error, state, "cannot notify systemd");
    }
}
