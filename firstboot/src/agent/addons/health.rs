//! Whether an addon works, and if not, why.

use anyhow::{Context, Result, bail};
use kiln_spec::addon::ObjectId;
use serde_json::Value;

use super::store::Entry;
use crate::agent::{
    kube::{client::Api, kinds::Kinds, kubelet},
    node::Node,
};

pub fn check(node: &Node, api: &Api, kinds: &mut Kinds, entry: &Entry) -> Result<()> {
    for id in entry.wanted.iter().filter(|id| can_fail(id)) {
        let path = kinds.find(&id.api_version, &id.kind)?.with_context(|| format!("{id}: its kind has gone"))?.path(id);
        let Some(object) = api.get::<Value>(&path)? else {
            if runs_once(id) {
                continue;
            }
            bail!("{id} is missing");
        };
        if let Some(trouble) = trouble(&object) {
            bail!("{id}: {trouble}{}", pod_trouble(api, &object).map_or_default(|cause| format!("; {cause}")));
        }
    }
    // With no Node registered yet, a DaemonSet has all the pods that it wants.
    if entry.is_network { kubelet::check_ready(node, api) } else { Ok(()) }
}

pub fn runs_once(id: &ObjectId) -> bool {
    id.is("batch", "Job") || id.is("", "Pod")
}

fn can_fail(id: &ObjectId) -> bool {
    let is_inert = ["", "apiextensions.k8s.io", "rbac.authorization.k8s.io"].contains(&id.group());
    id.is("", "Pod") || !(is_inert || id.is_release())
}

fn trouble(object: &Value) -> Option<String> {
    let (spec, status) = (&object["spec"], &object["status"]);
    let count = |key: &str| status[key].as_u64().unwrap_or(0);
    let lacking = |have: u64, want: u64, what: &str| (have < want).then(|| format!("{have} of {want} pods are {what}"));
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let strategy = &spec["updateStrategy"];
    let rolls = strategy["type"] != "OnDelete" && strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0) == 0;
    let workload = |updated: &str, available: &str, want: u64| {
        let is_seen = status["observedGeneration"] == object["metadata"]["generation"];
        let unseen = (!is_seen).then(|| "its controller has not seen it yet".to_owned());
        unseen.or(lacking(count(updated), want, "up to date").filter(|_| rolls)).or(lacking(
            count(available),
            want,
            "available",
        ))
    };
    match (object["apiVersion"].as_str()?, object["kind"].as_str()?) {
        ("apps/v1", "Deployment" | "StatefulSet") => workload("updatedReplicas", "availableReplicas", replicas)
            .or((count("replicas") > replicas).then(|| "old pods still run".to_owned())),
        ("apps/v1", "DaemonSet") => {
            workload("updatedNumberScheduled", "numberAvailable", count("desiredNumberScheduled"))
        }
        ("batch/v1", "Job") if status["completionTime"].is_null() && spec["suspend"] != true => {
            Some(condition(object, &["Failed"], "True").unwrap_or_else(|| "it has not completed".to_owned()))
        }
        ("v1", "Pod") if status["phase"] == "Succeeded" => None,
        ("v1", "Pod") if status["phase"] == "Pending" => why_down(object).or(Some("it is pending".to_owned())),
        _ => condition(object, &["Ready", "Available"], "False"),
    }
}

fn condition(object: &Value, kinds: &[&str], status: &str) -> Option<String> {
    let is_it =
        |condition: &&Value| kinds.iter().any(|kind| condition["type"] == *kind) && condition["status"] == status;
    Some(reason(object["status"]["conditions"].as_array()?.iter().find(is_it)?))
}

fn reason(about: &Value) -> String {
    let parts: Vec<&str> = ["reason", "message"].iter().filter_map(|key| about[key].as_str()).collect();
    if parts.is_empty() { "it is not ready".to_owned() } else { parts.join(": ") }
}

/// What keeps one of a workload's pods down.
fn pod_trouble(api: &Api, workload: &Value) -> Option<String> {
    let labels = workload["spec"]["selector"]["matchLabels"].as_object()?.iter();
    let selector: Vec<String> = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
    let namespace = workload["metadata"]["namespace"].as_str()?;
    let path = format!("/api/v1/namespaces/{namespace}/pods?limit=30&labelSelector={}", selector.join(","));
    let pods: Value = api.get(&path).ok()??;
    pods["items"].as_array()?.iter().find_map(why_down).or(condition(workload, &["ReplicaFailure"], "True"))
}

pub fn why_down(pod: &Value) -> Option<String> {
    let lists = ["initContainerStatuses", "containerStatuses"].map(|key| pod["status"][key].as_array());
    let waiting = lists.into_iter().flatten().flatten().find_map(|container| container["state"].get("waiting"));
    condition(pod, &["PodScheduled"], "False").or(waiting.map(reason))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(api_version: &str, kind: &str, status: &Value) -> Option<String> {
        trouble(&json!({ "apiVersion": api_version, "kind": kind, "metadata": { "generation": 2 }, "status": status }))
    }

    #[test]
    fn a_rollout_is_healthy_only_once_its_new_pods_are() {
        let deployment = |seen, all, available| {
            let status = json!({ "observedGeneration": seen, "replicas": all, "updatedReplicas": 1, "availableReplicas": available });
            of("apps/v1", "Deployment", &status)
        };
        assert_eq!(deployment(2, 1, 1), None);
        assert_eq!(deployment(1, 1, 1).unwrap(), "its controller has not seen it yet");
        assert_eq!(deployment(2, 2, 1).unwrap(), "old pods still run");
        assert_eq!(deployment(2, 1, 0).unwrap(), "0 of 1 pods are available");
    }

    #[test]
    fn a_custom_resource_is_taken_at_its_word() {
        let ready = |status| json!({ "conditions": [{ "type": "Ready", "status": status, "message": "no disk" }] });
        assert_eq!(of("a.example/v1", "Job", &ready("False")).unwrap(), "no disk");
        assert_eq!((of("a.example/v1", "Job", &ready("True")), of("a.example/v1", "Job", &json!(null))), (None, None));
        assert!(of("batch/v1", "Job", &json!({})).is_some());
    }
}
