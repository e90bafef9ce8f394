//! What can go wrong in a cluster, as a cause and a remedy.

use std::fmt;

use serde_json::Value;

use super::api::{items, text};

const POD_SECURITY: &str = "The proofs need NET_RAW, and sidecars and tunnels NET_ADMIN. If you may, give \
    --namespace-label pod-security.kubernetes.io/enforce=privileged";

/// A fault of the cluster, or of our access to it, which every later variant would meet too.
#[derive(Debug)]
pub(crate) struct ClusterError(pub(super) String);

impl fmt::Display for ClusterError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for ClusterError {}

fn cluster_error(what: &str, cause: &str, remedy: &str) -> ClusterError {
    let cause: String = cause
        .trim()
        .replace(char::is_control, " ")
        .chars()
        .take(600)
        .collect();
    let cause = cause.trim_end_matches('.');
    ClusterError(format!("{what}: {cause}. {remedy}").trim_end().to_owned())
}

/// From what a failed kubectl printed.
pub(super) fn of_kubectl(verb: &str, context: &str, printed: &str) -> ClusterError {
    let is_noise = |line: &&str| line.starts_with("Warning:") || line.contains("Unhandled Error");
    let cause = printed
        .lines()
        .find(|line| !is_noise(line))
        .unwrap_or(printed);
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| cause.contains(phrase));
    if has(&["violates PodSecurity"]) {
        cluster_error("Pod Security refused a pod", cause, POD_SECURITY)
    } else if has(&["context was not found", "does not exist"]) && has(&["context"]) {
        let what = format!("kubectl has no context {context:?}");
        cluster_error(&what, cause, "`kubectl config get-contexts` lists them")
    } else if has(&["Unauthorized", "must be logged in", "getting credentials"]) {
        let what = format!("the cluster of {context:?} does not know you");
        cluster_error(&what, cause, "Log in again")
    } else if has(&["forbidden: User"]) {
        cluster_error(
            "a right is missing",
            cause,
            "Ask the cluster's administrator for it",
        )
    } else if has(&[
        "Unable to connect",
        "connection to the server",
        "dial tcp",
        "deadline exceeded",
    ]) {
        let what = format!("the cluster of {context:?} cannot be reached");
        cluster_error(
            &what,
            cause,
            "Check that it is running, and your network or VPN",
        )
    } else {
        cluster_error(&format!("`{verb}` failed"), cause, "")
    }
}

/// Why the pod, or the Job that this event is about, will not start by waiting.
pub(super) fn of_object(object: &Value) -> Option<ClusterError> {
    if object["kind"] == "Event" {
        let cause = text(&object["message"]);
        return (object["reason"] == "FailedCreate").then(|| {
            match cause.contains("violates PodSecurity") {
                true => cluster_error("Pod Security refused a pod", cause, POD_SECURITY),
                false => cluster_error(
                    "the cluster refused a pod",
                    cause,
                    "Check its quotas and admission policies",
                ),
            }
        });
    }
    let (name, status) = (text(&object["metadata"]["name"]), &object["status"]);
    if let Some(condition) = items(&status["conditions"]).find(|it| it["reason"] == "Unschedulable")
    {
        return Some(cluster_error(
            &format!("the pod {name} cannot be scheduled"),
            text(&condition["message"]),
            "Free or uncordon its node, or name others with --nodes",
        ));
    }
    container_statuses(object).find_map(|container| {
        let (waiting, image) = (&container["state"]["waiting"], text(&container["image"]));
        let (what, remedy) = match text(&waiting["reason"]) {
            "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => (
                format!("the image {image} cannot be pulled"),
                "Push it where the nodes can reach it, check --repository, --tag and --envoy-image, \
                 and for a private registry give --pull-secret",
            ),
            "CreateContainerConfigError" | "CreateContainerError" => {
                (format!("the pod {name} cannot start"), "")
            }
            _ => return None,
        };
        Some(cluster_error(&what, text(&waiting["message"]), remedy))
    })
}

/// What has ended in a pod whose containers should run on.
pub(super) fn crash(pod: &Value) -> Option<String> {
    let name = text(&pod["metadata"]["name"]);
    let ended = container_statuses(pod).find_map(|container| {
        let end = container["state"].get("terminated")?;
        let is_init = items(&pod["status"]["initContainerStatuses"]).any(|it| it == container);
        (!is_init || end["exitCode"] != 0).then(|| {
            format!(
                "the container {} of {name} ended with status {} ({}): {}",
                text(&container["name"]),
                end["exitCode"],
                text(&end["reason"]),
                crate::process::log_tail(text(&end["message"]))
            )
        })
    });
    let status = &pod["status"];
    let failed = || format!("the pod {name} failed: {}", text(&status["message"]));
    ended.or_else(|| (status["phase"] == "Failed").then(failed))
}

pub(super) fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    let status = &pod["status"];
    items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_container_may_end_well_and_no_other() {
        let pod = |list: &str, code| {
            let container = json!({"name": "c", "state": {"terminated": {"exitCode": code}}});
            json!({"metadata": {"name": "p"}, "status": {list: [container]}})
        };
        assert_eq!(crash(&pod("initContainerStatuses", 0)), None);
        assert!(
            crash(&pod("initContainerStatuses", 1))
                .unwrap()
                .contains("status 1")
        );
        assert!(crash(&pod("containerStatuses", 0)).is_some());
    }
}
