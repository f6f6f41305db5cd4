//! Wiping a node's state, and finding out what that would destroy.

use std::{collections::BTreeMap, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Result, ensure};
use kiln_plumbing::file;
use kiln_spec::{api::Reason, metadata::Metadata, name::NodeName, upgrade::Verdict};
use serde_json::Value;

use super::slots::{self, Slots};
use crate::{
    agent::{
        cluster::{
            leave,
            lock::{self, OPERATOR},
        },
        kube::client::Api,
        node::Node,
        source, state,
    },
    boot::wipe,
};

/// The next boot does it.
pub fn order_wipe(node: &Node) -> Result<()> {
    let is_alone = node.is_control_plane() && node.cluster().control_planes.len() == 1;
    ensure!(!is_alone, "{} is the only control plane, and the cluster would end with its state", node.name());
    let (running, _) = slots::installed(&Slots::open(node.platform)?)?;
    ensure!(running.verdict == Verdict::Good, "{} is still on trial", node.name());
    source::keep(&Metadata { may_found: false, ..Metadata::clone(&node.metadata) })?;
    file::write(Path::new("/").join(wipe::ORDER), 0o600, "")
}

pub fn remove_member(node: &Node, api: &Api, token: &str, name: &NodeName) -> Result<()> {
    ensure!(name != node.name(), Reason::Unavailable.because(format!("{name} cannot remove its own etcd member")));
    lock::confirm(api, &OPERATOR, token)?;
    leave::remove_member(node, api, token, name)
}

pub fn on_state(node: &Node, mut paths: Vec<String>) -> Result<Vec<String>> {
    let state = Path::new(state::FOLDER).metadata()?.dev();
    // A container's data disks are folders of the host, as its state is.
    let is_data = |path: &Path| node.settings().storage.data.iter().any(|data| path.starts_with(data.mount.as_str()));
    let is_on_state = |path: &Path| path.metadata().is_ok_and(|found| found.dev() == state) && !is_data(path);
    paths.retain(|path| Path::new(path).canonicalize().is_ok_and(|path| is_on_state(&path)));
    Ok(paths)
}

pub fn volumes(api: &Api, name: &NodeName) -> Result<BTreeMap<String, String>> {
    let mut labels = api.node(name.as_str())?.map_or_default(|object| object.metadata.labels);
    labels.entry("kubernetes.io/hostname".into()).or_insert_with(|| name.to_string());
    let mut volumes = BTreeMap::new();
    api.list("/api/v1/persistentvolumes?", |volume: Value| {
        let spec = &volume["spec"];
        let path = spec["local"]["path"].as_str().or(spec["hostPath"]["path"].as_str());
        if let (Some(name), Some(path)) = (volume["metadata"]["name"].as_str(), path)
            && may_be_on(&spec["nodeAffinity"], &labels)
        {
            volumes.insert(name.to_owned(), path.to_owned());
        }
        Ok(())
    })?;
    Ok(volumes)
}

/// Errs towards yes: only an `In` that the node's own label does not meet rules it out.
fn may_be_on(affinity: &Value, labels: &BTreeMap<String, String>) -> bool {
    let rules_out = |rule: &Value| {
        let own = rule["key"].as_str().and_then(|key| labels.get(key));
        let values = rule["values"].as_array().filter(|_| rule["operator"] == "In");
        own.zip(values).is_some_and(|(own, values)| values.iter().all(|value| value != own))
    };
    let may_hold = |term: &Value| !term["matchExpressions"].as_array().into_iter().flatten().any(rules_out);
    affinity["required"]["nodeSelectorTerms"].as_array().is_none_or(|terms| terms.iter().any(may_hold))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_counts_unless_it_is_surely_on_another_node() {
        let labels = [("host".to_owned(), "a".to_owned())].into();
        let counts = |key: &str, operator: &str, value: &str| {
            let term = json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": [value] }] });
            may_be_on(&json!({ "required": { "nodeSelectorTerms": [term] } }), &labels)
        };
        assert!(counts("host", "In", "a") && counts("host", "NotIn", "b") && counts("rack", "In", "1"));
        assert!(!counts("host", "In", "b") && may_be_on(&Value::Null, &labels));
    }
}
