//! Deletes what an addon no longer has, last things first.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::retry::retry;
use kiln_spec::{
    addon::{AddonState, ObjectId, is_system_namespace},
    name::AddonName,
};

use super::{
    chart,
    store::{self, Entry, Stage},
    turn::Turn,
};
use crate::agent::kube::object::{Head, Meta};

/// How long an object may take to go, before the turn fails and is tried again.
const DELETION_TIME: Duration = Duration::from_secs(5);

/// What these own goes with them, and they are counted themselves.
const PLAIN_OWNERS: [&str; 8] =
    ["CronJob", "DaemonSet", "Deployment", "Job", "Pod", "ReplicaSet", "Service", "StatefulSet"];

impl Turn<'_> {
    pub fn remove(&mut self, purge: bool) -> Result<()> {
        if let Some(heir) = self.prune(purge)? {
            bail!("it waits for {heir}, which takes over some of its objects");
        }
        let entry = self.entry();
        let kept: Vec<String> = entry.owned.iter().map(ToString::to_string).collect();
        let cause = format!(
            "kept: {}\nhint: `kiln apply --purge {}` deletes them, with their data",
            kept.join(", "),
            entry.name
        );
        entry.set(AddonState::Removed, (!kept.is_empty()).then_some(cause));
        Ok(())
    }

    /// `purge` also deletes what holds data. Nothing is deleted while the addon that is returned has yet to take over.
    pub fn prune(&mut self, purge: bool) -> Result<Option<AddonName>> {
        let entry = self.entry();
        let wanted: BTreeSet<&ObjectId> = entry.wanted.iter().collect();
        let mut stale: Vec<ObjectId> = entry.owned.iter().rev().filter(|id| !wanted.contains(id)).cloned().collect();
        stale.sort_by_key(|id| id.is("", "Namespace"));
        if let Some(heir) = self.heir(&stale)? {
            return Ok(Some(heir));
        }
        for id in stale {
            if self.let_go(&id, purge).with_context(|| format!("cannot delete {id}"))? {
                self.entry().owned.retain(|other| *other != id);
            }
        }
        Ok(None)
    }

    /// An addon that lists one of `stale`, and has not been applied yet.
    fn heir(&self, stale: &[ObjectId]) -> Result<Option<AddonName>> {
        let stale: BTreeSet<&ObjectId> = stale.iter().filter(|id| !id.is("", "Namespace")).collect();
        let is_due = |entry: &&Entry| !stale.is_empty() && !entry.is_off_the_list() && entry.stage < Stage::Objects;
        for entry in self.ledger.entries.iter().filter(is_due) {
            if store::bundle(self.api, entry.digest)?.ids().any(|id| stale.contains(&id)) {
                return Ok(Some(entry.name.clone()));
            }
        }
        Ok(None)
    }

    /// Returns false if the object is kept for its data.
    fn let_go(&mut self, id: &ObjectId, purge: bool) -> Result<bool> {
        if id.is_release() {
            return if self.is_wanted(id, true) { Ok(true) } else { chart::uninstall(self.node, id).map(|()| true) };
        }
        let Some(resource) = self.kinds.find_in_any_version(id)? else { return Ok(true) };
        let (path, is_namespace) = (resource.path(id), id.is("", "Namespace"));
        if self.is_wanted(id, resource.namespaced) || is_namespace && is_system_namespace(&id.name) {
            return Ok(true);
        }
        let Some(Head { metadata }) = self.api.get(&path)? else { return Ok(true) };
        let is_kept = match is_namespace {
            _ if purge => false,
            true => self.holds_anything(&id.name),
            false => id.holds_data() || chart::is_marked_kept(&metadata),
        };
        if !is_kept {
            self.delete(&path)?;
        }
        Ok(!is_kept)
    }

    /// By any addon: an object may have moved to another, or to another version of its API.
    fn is_wanted(&self, id: &ObjectId, has_namespace: bool) -> bool {
        let mut wanted = self.ledger.entries.iter().flat_map(|entry| &entry.wanted);
        wanted.any(|other| {
            other.is(id.group(), &id.kind)
                && other.name == id.name
                && (!has_namespace || other.namespace == id.namespace)
        })
    }

    /// Returns once it has gone: its finalizer may need a controller that is deleted next.
    pub fn delete(&self, path: &str) -> Result<()> {
        self.api.delete(&format!("{path}?propagationPolicy=Background"))?;
        retry(DELETION_TIME, || {
            ensure!(self.api.get::<Head>(path)?.is_none(), "it waits for its finalizers");
            Ok(())
        })
    }

    /// In doubt, it does.
    fn holds_anything(&self, namespace: &str) -> bool {
        let is_empty = || {
            self.kinds.namespaced()?.into_iter().try_for_each(|resource| {
                let look = |Head { metadata }| {
                    ensure!(!counts(&resource.kind, &metadata));
                    Ok(())
                };
                self.api.list(&format!("{}?", resource.collection(namespace)), look).map(drop)
            })
        };
        is_empty().is_err()
    }
}

/// Whether an object is somebody's, and not only what Kubernetes puts into a namespace by itself.
fn counts(kind: &str, object: &Meta) -> bool {
    let is_given = matches!(
        (kind, object.name.as_str()),
        ("Event" | "Endpoints" | "Lease", _) | ("ServiceAccount", "default") | ("ConfigMap", "kube-root-ca.crt")
    );
    let is_owned = object.owner_references.iter().any(|owner| PLAIN_OWNERS.contains(&owner.kind.as_str()));
    kind == "PersistentVolumeClaim" || !(is_given || is_owned || object.deletion_timestamp.is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_or_anything_that_somebody_made_keeps_a_namespace() {
        let counted = |kind, owner: &str| {
            counts(
                kind,
                &serde_json::from_value(json!({ "name": "default", "ownerReferences": [{ "kind": owner }] })).unwrap(),
            )
        };
        assert!(counted("PersistentVolumeClaim", "StatefulSet") && counted("Secret", "Database"));
        assert!(!counted("Pod", "ReplicaSet") && !counted("ServiceAccount", ""));
    }
}
