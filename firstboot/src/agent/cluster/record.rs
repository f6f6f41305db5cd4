//! What the cluster holds of what was applied: one Secret for the record, and one for each node's settings.

use anyhow::{Context, Result, ensure};
use kiln_spec::{
    api::{Commit, FORMAT, Lock, Reason, Record},
    metadata::{NodeSettings, Roster, Settings},
    name::{NodeName, Role},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    lock::{self, OPERATOR},
    vault::{NAMESPACE, load, path, secret},
};
use crate::agent::{
    kube::{
        client::{Api, status_of},
        marks,
        object::NODES,
    },
    node::Node,
    state::{self, put},
};

const RECORD: &str = "record";

/// A control plane's copy of the node list, for when Kubernetes is down.
const ROSTER_COPY: &str = "/var/lib/kiln/roster.json";

#[derive(Serialize, Deserialize)]
struct Applied {
    generation: u64,
    node: NodeSettings,
}

/// The record. If there is none, it is made from this node's metadata, after `prepare`.
pub fn open(node: &Node, api: &Api, prepare: impl FnOnce() -> Result<()>) -> Result<Record> {
    if let Some(record) = read(node, api)? {
        return Ok(record);
    }
    api.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE } }))?;
    grant_roles(node, api)?;
    prepare()?;
    let Settings { generation, cluster, roster, .. } = node.metadata.settings.clone();
    let record = Record { format: FORMAT, revision: generation, cluster, roster: roster.unwrap_or_default() };
    match api.swap(&secret(RECORD, &record)?) {
        Err(error) if status_of(&error) != Some(409) => Err(error),
        _ => require(node, api),
    }
}

pub fn require(node: &Node, api: &Api) -> Result<Record> {
    Ok(read(node, api)?.ok_or_else(|| Reason::Unavailable.because("the cluster is still being founded"))?)
}

fn read(node: &Node, api: &Api) -> Result<Option<Record>> {
    let Some(mut record) = load::<Record>(api, RECORD)? else { return Ok(None) };
    ensure!(record.format <= FORMAT, "a newer release wrote the cluster's record\nhint: boot that release");
    // A restored snapshot can be older than a removal.
    keep_removals(&mut record.roster, &known_roster(node)?);
    put(ROSTER_COPY, 0o600, serde_json::to_vec(&record.roster)?)?;
    Ok(Some(record))
}

/// The node list as this control plane last saw it.
pub fn known_roster(node: &Node) -> Result<Roster> {
    let own = node.metadata.settings.roster.clone().unwrap_or_default();
    let Some(json) = state::read_if_there(ROSTER_COPY)? else { return Ok(own) };
    let mut copy = serde_json::from_slice(&json).context(ROSTER_COPY)?;
    keep_removals(&mut copy, &own);
    Ok(copy)
}

fn keep_removals(roster: &mut Roster, other: &Roster) {
    for (name, &revision) in &other.removed {
        roster.removed.entry(name.clone()).and_modify(|known| *known = revision.max(*known)).or_insert(revision);
    }
}

pub fn refuse_stale(record: &Record, revision: u64) -> Result<()> {
    let message = format!(
        "the cluster is at revision {}, and this checkout knows only revision {revision}\nhint: fetch the changes that \
         were applied since, as with `git pull`",
        record.revision
    );
    ensure!(revision >= record.revision, Reason::Stale.because(message));
    Ok(())
}

/// Takes or extends the operator's lock. A checkout is checked when it takes it, since its holder moves the revision on.
pub fn lock(node: &Node, api: &Api, wanted: &Lock, revision: u64) -> Result<()> {
    if lock::confirm(api, &OPERATOR, &wanted.token).is_ok() {
        return Ok(());
    }
    lock::take(api, &OPERATOR, &wanted.token, &wanted.holder)?;
    let checked = require(node, api).and_then(|record| refuse_stale(&record, revision));
    checked.or_else(|stale| lock::release(api, &OPERATOR, &wanted.token).and(Err(stale)))
}

pub fn commit(node: &Node, api: &Api, commit: Commit) -> Result<()> {
    let Commit { token, mut record, nodes } = commit;
    lock::confirm(api, &OPERATOR, &token)?;
    lock::extend_during(api, &OPERATOR, &token, || {
        let old = require(node, api)?;
        refuse_stale(&old, record.revision)?;
        keep_removals(&mut record.roster, &old.roster);
        for node in nodes {
            let name = node.name.clone();
            let stored = api.apply(&secret(&entry(&name), &Applied { generation: record.revision, node })?);
            stored.with_context(|| format!("cannot record the settings of {name}"))?;
        }
        for name in old.roster.nodes.keys().filter(|name| !record.roster.nodes.contains_key(name)) {
            api.delete(&path(&entry(name)))?;
        }
        api.apply(&secret(RECORD, &record)?)?;
        if record != old {
            api.list(&format!("{NODES}?"), |object| marks::mark(api, &record, &object))?;
        }
        require(node, api).map(drop)
    })
}

/// Ends the access of every certificate that was made for `name` before `revision`.
pub fn note_removal(node: &Node, api: &Api, name: &NodeName, revision: u64) -> Result<()> {
    let mut record = require(node, api)?;
    refuse_stale(&record, revision)?;
    record.revision = revision;
    record.roster.removed.insert(name.clone(), revision);
    api.delete(&path(&entry(name)))?;
    api.apply(&secret(RECORD, &record)?)?;
    require(node, api).map(drop)
}

pub fn settings_of(api: &Api, record: &Record, name: &NodeName) -> Result<Option<Settings>> {
    Ok(load(api, &entry(name))?.map(|Applied { generation, node }| {
        let roster = (node.role == Role::ControlPlane).then(|| record.roster.clone());
        Settings { generation, cluster: record.cluster.clone(), node, roster }
    }))
}

fn entry(name: &NodeName) -> String {
    format!("node-{name}")
}

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// Lets administrators in, and nodes find each other's pods.
fn grant_roles(node: &Node, api: &Api) -> Result<()> {
    let binding = |name: &str, role: &str, group: &str| {
        let (role, group) = (json!({ "kind": "ClusterRole", "name": role }), json!({ "kind": "Group", "name": group }));
        json!({ "apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": { "name": name }, "roleRef": role, "subjects": [group] })
    };
    api.apply(&binding("kubeadm:cluster-admins", "cluster-admin", "kubeadm:cluster-admins"))?;
    if node.cluster().builtin_network {
        let rules = json!([{ "apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"] }]);
        api.apply(&json!({ "apiVersion": RBAC, "kind": "ClusterRole", "metadata": { "name": "kiln:pod-routes" }, "rules": rules }))?;
        api.apply(&binding("kiln:pod-routes", "kiln:pod-routes", "system:nodes"))?;
    }
    Ok(())
}
