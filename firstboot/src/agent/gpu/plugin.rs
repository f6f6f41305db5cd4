//! Why the device plugin gives a node no capacity. Only a control plane can see enough to say.

use anyhow::{Context, Result};
use kiln_spec::gpu::{Broken, Link};
use serde_json::Value;

use crate::agent::{
    addons::health,
    kube::{client::Api, object::NODES},
};

/// Kiln's addon, NVIDIA's chart and the GPU Operator all have this in the name of their DaemonSet.
const NAME: &str = "nvidia-device-plugin";

pub fn diagnose(api: &Api, name: &str) -> Result<Broken> {
    let node: Value = api.get(&format!("{NODES}/{name}"))?.context("its Node has gone")?;
    let mut findings = Vec::new();
    api.list("/apis/apps/v1/daemonsets?", |set: Value| {
        let set_name = text(&set["metadata"]["name"]);
        if set_name.contains(NAME) && !set_name.contains("mps") {
            findings.push(look_at(api, &node, &set)?);
        }
        Ok(())
    })?;
    // Of several, each for some of the nodes, the one that got the furthest is this node's.
    let furthest = findings.into_iter().max_by_key(|broken| broken.link == Link::PluginFailing);
    Ok(furthest.unwrap_or_else(|| {
        let cure = format!("hint: add an `[[addon]]` with `name = \"{NAME}\"` to the cluster file");
        Link::PluginNotScheduled.because(format!("the cluster has no device plugin\n{cure}"))
    }))
}

fn look_at(api: &Api, node: &Value, set: &Value) -> Result<Broken> {
    let (name, metadata) = (text(&node["metadata"]["name"]), &set["metadata"]);
    let namespace = format!("/api/v1/namespaces/{}", text(&metadata["namespace"]));
    let mut own = None;
    // One that waits for the scheduler names its node only in its affinity.
    for place in [name, ""] {
        api.list(&format!("{namespace}/pods?fieldSelector=spec.nodeName={place}&"), |pod: Value| {
            let is_for_node =
                !place.is_empty() || pod["spec"]["affinity"].to_string().contains(&format!("[\"{name}\"]"));
            if is_for_node && pod["metadata"]["ownerReferences"][0]["uid"] == metadata["uid"] {
                own = Some(pod);
            }
            Ok(())
        })?;
    }
    let warning = |about: &Value| {
        let query = format!("fieldSelector=type=Warning,involvedObject.uid={}", text(&about["metadata"]["uid"]));
        let events: Value = api.get(&format!("{namespace}/events?{query}")).ok()??;
        Some(text(&events["items"].as_array()?.last()?["message"]).to_owned())
    };
    let Some(pod) = own else {
        let cause = why_no_pod(node, &set["spec"]["template"]["spec"]).or_else(|| warning(set));
        let cause = cause.unwrap_or_else(|| "it has no pod for this node: see its node affinity".to_owned());
        return Ok(Link::PluginNotScheduled.because(format!("DaemonSet {}: {cause}", text(&metadata["name"]))));
    };
    let log = || {
        let container = text(&pod["spec"]["containers"][0]["name"]);
        let log = api.fetch(&format!(
            "{namespace}/pods/{}/log?tailLines=3&container={container}",
            text(&pod["metadata"]["name"])
        ));
        Some(String::from_utf8_lossy(&log.ok()?).trim().to_owned()).filter(|log| !log.is_empty())
    };
    Ok(why_no_capacity(&pod, log().or_else(|| warning(&pod))))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// `pod` is the spec of the DaemonSet's pods.
fn why_no_pod(node: &Value, pod: &Value) -> Option<String> {
    let mut selector = pod["nodeSelector"].as_object().into_iter().flatten();
    if let Some((key, value)) = selector.find(|(key, value)| node["metadata"]["labels"][key] != **value) {
        return Some(format!("it wants the label {key}={}, which the node lacks", text(value)));
    }
    let keeps_off = |taint: &&Value| {
        // The controller adds tolerations of Kubernetes' own taints.
        let is_harmless =
            taint["effect"] == "PreferNoSchedule" || text(&taint["key"]).starts_with("node.kubernetes.io/");
        !is_harmless
            && !pod["tolerations"].as_array().into_iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    let taint = node["spec"]["taints"].as_array()?.iter().find(keeps_off)?;
    let [key, value, effect] = ["key", "value", "effect"].map(|field| text(&taint[field]));
    Some(format!("it does not tolerate the taint {key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" }))
}

fn tolerates(toleration: &Value, taint: &Value) -> bool {
    let agrees = |field: &str| text(&toleration[field]) == text(&taint[field]);
    ["key", "effect"].iter().all(|field| text(&toleration[field]).is_empty() || agrees(field))
        && (toleration["operator"] == "Exists" || agrees("value"))
}

/// `said` is the end of its log, or else the last warning about it.
fn why_no_capacity(pod: &Value, said: Option<String>) -> Broken {
    let state =
        health::why_down(pod).unwrap_or_else(|| format!("it is {}, and offers no GPU", text(&pod["status"]["phase"])));
    let cause = format!("pod {}: {state}", text(&pod["metadata"]["name"]));
    if text(&pod["spec"]["nodeName"]).is_empty() {
        return Link::PluginNotScheduled.because(cause);
    }
    let said = said.map_or_default(|said| format!("\n{said}"));
    let is_runtime = ["no runtime for", "nvidia-container-runtime did not", "unresolvable CDI"]
        .iter()
        .any(|sign| said.contains(sign));
    if is_runtime { Link::Runtime } else { Link::PluginFailing }.because(cause + &said)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_taint_or_a_label_that_keeps_the_plugin_off_is_named() {
        let taints = [
            json!({ "key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule" }),
            json!({ "key": "team", "value": "ml", "effect": "NoSchedule" }),
        ];
        let node = json!({ "metadata": { "labels": { "a": "1" } }, "spec": { "taints": taints } });
        let with = |toleration: Value| {
            why_no_pod(&node, &json!({ "nodeSelector": { "a": "1" }, "tolerations": [toleration] }))
        };
        for toleration in [json!({ "operator": "Exists" }), json!({ "key": "team", "value": "ml" })] {
            assert_eq!(with(toleration), None);
        }
        for toleration in [json!({ "key": "team" }), json!({ "operator": "Exists", "effect": "NoExecute" })] {
            assert_eq!(with(toleration).unwrap(), "it does not tolerate the taint team=ml:NoSchedule");
        }
        assert!(why_no_pod(&node, &json!({ "nodeSelector": { "b": "2" } })).unwrap().contains("the label b=2"));
    }

    #[test]
    fn a_pod_tells_the_scheduler_from_the_runtime_from_the_plugin() {
        let unscheduled = json!({ "type": "PodScheduled", "status": "False", "message": "Too many pods" });
        let broken =
            why_no_capacity(&json!({ "metadata": { "name": "p" }, "status": { "conditions": [unscheduled] } }), None);
        assert_eq!(broken.to_string(), "plugin not scheduled: pod p: Too many pods");
        let placed =
            json!({ "metadata": { "name": "p" }, "spec": { "nodeName": "n" }, "status": { "phase": "Running" } });
        let with = |said: &str| why_no_capacity(&placed, Some(said.to_owned()));
        assert_eq!(
            with("NVML failed").to_string(),
            "plugin failing: pod p: it is Running, and offers no GPU\nNVML failed"
        );
        assert_eq!(with("no runtime for \"nvidia\" is configured").link, Link::Runtime);
    }
}
