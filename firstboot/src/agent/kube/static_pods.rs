//! What etcd's manifest and those of the other static pods have in common.

use anyhow::Result;
use kiln_plumbing::{file, yaml};
use serde_json::json;

use super::kubeadm::PATCHES;
use crate::agent::state::{Product, put, remove_if_there};

pub const INPUTS_ANNOTATION: &str = "kiln/inputs";

/// kubeadm will not replace a manifest that it cannot parse. Whole ones stay, so that their pods keep running.
pub fn rewrite(product: &Product, write: impl FnOnce() -> Result<String>) -> Result<()> {
    for path in &product.files {
        let pod = file::read_text(path).ok().and_then(|text| yaml::parse(&text).ok());
        // `status` is the last key that kubeadm writes.
        if pod.is_none_or(|pod| !pod["status"].is_object()) {
            remove_if_there(path)?;
        }
    }
    write().map(drop)
}

/// What kubeadm lays over a static pod: where Prometheus finds it, and probes that a slow machine survives.
pub fn write_patch(component: &str, port: u16, inputs: Option<&str>) -> Result<()> {
    let mut container = json!({
        "name": component,
        "startupProbe": { "initialDelaySeconds": 0, "periodSeconds": 2, "failureThreshold": 450 },
        "livenessProbe": { "failureThreshold": 18 },
    });
    if ["etcd", "kube-apiserver"].contains(&component) {
        container["readinessProbe"] = json!({ "periodSeconds": 5 });
    }
    let annotations = json!({
        "prometheus.io/scrape": "true",
        "prometheus.io/scheme": "https",
        "prometheus.io/port": port.to_string(),
        INPUTS_ANNOTATION: inputs,
    });
    let patch = json!({ "metadata": { "annotations": annotations }, "spec": { "containers": [container] } });
    put(format!("{PATCHES}/{component}+strategic.json"), 0o600, patch.to_string()).map(drop)
}
