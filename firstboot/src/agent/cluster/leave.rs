//! Taking a node out of the cluster.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use kiln_plumbing::{process::Run, retry::retry};
use kiln_spec::{api::Reason, name::NodeName};
use serde_json::json;

use super::{
    decide::{self, Member},
    lock::{self, MEMBERS, OPERATOR},
    record, vip,
};
use crate::agent::{
    kube::{
        client::Api,
        etcd::Etcd,
        kubelet,
        object::{NODES, NodeObject},
    },
    node::Node,
    paths::ROOT_KUBECONFIG,
};

/// etcd refuses a change of members for a few seconds after one of them has connected.
const MEMBERS_TIME: Duration = Duration::from_mins(2);

const DRAIN_SECONDS: u64 = 600;

/// Removes another node, as far as it is still there.
pub fn remove(
    node: &Node,
    api: &Api,
    token: &str,
    (name, revision): (&NodeName, u64),
    force: bool,
    report: &dyn Fn(&str),
) -> Result<()> {
    ensure!(
        name != node.name(),
        Reason::Unavailable.because(format!("{name} cannot remove itself: that takes another control plane"))
    );
    lock::confirm(api, &OPERATOR, token)?;
    lock::extend_during(api, &OPERATOR, token, || {
        record::refuse_stale(&record::require(node, api)?, revision)?;
        let (object, etcd) = (api.node(name.as_str())?, Etcd::at(node, node.ip()?)?);
        let has_member = removable_member(&etcd.members()?, name, object.as_ref())?.is_some();
        if let Some(object) = &object {
            let hint = "it stays cordoned; `--force` deletes the pods that hold it up";
            drain(api, object, force, DRAIN_SECONDS, report)
                .with_context(|| format!("cannot drain {name} ({hint})"))?;
        }
        // From here on it cannot come back by itself.
        record::note_removal(node, api, name, revision)?;
        if has_member {
            report(&format!("removing the etcd member {name}"));
            remove_member(node, api, token, name)?;
        }
        report(&format!("deleting the Node {name}"));
        retry(MEMBERS_TIME, || api.delete(&format!("{NODES}/{name}")))?;
        node.state.update(|state| state.addresses.retain(|known, _| known != name))
    })
}

/// Takes another node out of etcd, if it is in it and the others keep their quorum.
pub fn remove_member(node: &Node, api: &Api, token: &str, name: &NodeName) -> Result<()> {
    let (object, etcd) = (api.node(name.as_str())?, Etcd::at(node, node.ip()?)?);
    let remove = || removable_member(&etcd.members()?, name, object.as_ref())?.map_or(Ok(()), |id| etcd.remove(id));
    retry(MEMBERS_TIME, || {
        lock::take(api, &MEMBERS, token, &format!("the removal of {name}"))?;
        lock::release_after(api, &MEMBERS, token, remove)
    })
}

fn removable_member(members: &[Member], name: &NodeName, object: Option<&NodeObject>) -> Result<Option<u64>> {
    let addresses = object.map_or_default(NodeObject::addresses);
    let is_nameless_at =
        |member: &Member| member.name.is_empty() && member.ip.is_some_and(|ip| addresses.contains(&ip));
    let Some(member) = members.iter().find(|member| member.name == name.as_str() || is_nameless_at(member)) else {
        return Ok(None);
    };
    decide::may_remove(members, member.id).map_err(|reason| anyhow!("{name} is not removed: {reason}"))?;
    Ok(Some(member.id))
}

pub fn drain(api: &Api, object: &NodeObject, force: bool, seconds: u64, report: &dyn Fn(&str)) -> Result<()> {
    let name = &object.metadata.name;
    if object.ready().is_none_or(|ready| ready.status == "Unknown") {
        report(&format!("{name} is not reporting, so its pods go with its Node"));
        return api.patch(&format!("{NODES}/{name}"), &json!({ "spec": { "unschedulable": true } }));
    }
    report(&format!("draining {name}"));
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["--kubeconfig", ROOT_KUBECONFIG, "drain", name, "--ignore-daemonsets", "--delete-emptydir-data"]);
    // A machine that has just died still looks Ready, and would never confirm that its pods are gone.
    kubectl.args([&format!("--timeout={}s", seconds.max(1)), "--skip-wait-for-delete-timeout=10"]);
    if force {
        kubectl.args(["--force", "--disable-eviction"]);
    }
    kubectl.run().map(drop)
}

pub fn stay_down(node: &Node) -> Result<()> {
    vip::stop()?;
    kubelet::halt(node)
}
