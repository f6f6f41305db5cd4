//! What the cluster holds of its addons: the list, each one's bundle, and how far each has come.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kiln_plumbing::gzip;
use kiln_spec::{
    addon::{AddonState, AddonStatus, Bundle, ObjectId, Packed},
    api::FORMAT,
    digest::Digest,
    name::AddonName,
    text::Bytes,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::agent::{
    cluster::{
        lock::{self, OPERATOR},
        vault::{self, NAMESPACE},
    },
    kube::{
        client::{Api, status_of},
        object::Head,
    },
    node::Node,
};

const LIST: &str = "addons";
const LEDGER: &str = "addons-ledger";
const BUNDLE_LABEL: &str = "kiln/addon";

#[derive(Serialize, Deserialize)]
pub struct List {
    format: u32,
    pub addons: Vec<Listed>,
    pub purge: Vec<AddonName>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: AddonName,
    pub digest: Digest,
    pub block: bool,
}

/// Only the leader writes it. The entries are in the order in which they were last listed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    pub entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: AddonName,
    /// The bundle that all but `owned` and `pins` is about.
    pub digest: Digest,
    pub stage: Stage,
    pub state: AddonState,
    pub cause: Option<String>,
    /// When it should be healthy, in seconds since 1970.
    pub deadline: u64,
    pub is_network: bool,
    /// What it is made of.
    pub wanted: Vec<ObjectId>,
    /// All that it may have made, in that order. An object is noted before it is made, so no crash loses one.
    pub owned: Vec<ObjectId>,
    /// The first digest that each remote chart had.
    pub pins: BTreeMap<String, Digest>,
}

/// What has been done for a bundle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Nothing,
    PreHooks,
    Objects,
    Pruning,
    /// It has been healthy, and its `post` hooks have run.
    All,
}

impl Entry {
    pub fn new(listed: &Listed) -> Self {
        Self {
            name: listed.name.clone(),
            digest: listed.digest,
            stage: Stage::Nothing,
            state: AddonState::Waiting,
            cause: None,
            deadline: 0,
            is_network: false,
            wanted: Vec::new(),
            owned: Vec::new(),
            pins: BTreeMap::new(),
        }
    }

    pub fn set(&mut self, state: AddonState, cause: Option<String>) {
        (self.state, self.cause) = (state, cause);
    }

    pub fn is_off_the_list(&self) -> bool {
        matches!(self.state, AddonState::Removing | AddonState::Removed)
    }
}

/// The list. A cluster that has none yet starts with the one in this node's metadata.
pub fn list(node: &Node, api: &Api) -> Result<List> {
    if let Some(list) = read_list(api)? {
        return Ok(list);
    }
    match api.swap(&store_bundles(api, &node.metadata.addons, Vec::new())?) {
        Err(error) if status_of(&error) != Some(409) => Err(error),
        _ => read_list(api)?.context("the list of addons has gone"),
    }
}

fn read_list(api: &Api) -> Result<Option<List>> {
    let list: Option<List> = vault::load(api, LIST)?;
    list.as_ref().map_or(Ok(()), |list| check_format(list.format)).map(|()| list)
}

fn check_format(format: u32) -> Result<()> {
    ensure!(format <= FORMAT, "a newer release keeps the cluster's addons\nhint: boot that release");
    Ok(())
}

pub fn replace(api: &Api, token: &str, addons: &[Packed], purge: Vec<AddonName>) -> Result<()> {
    lock::confirm(api, &OPERATOR, token)?;
    api.apply(&store_bundles(api, addons, purge)?)?;
    let secrets = format!("/api/v1/namespaces/{NAMESPACE}/secrets?labelSelector={BUNDLE_LABEL}&");
    let forget = |Head { metadata }| {
        let is_listed = addons.iter().any(|addon| bundle_name(addon.digest) == metadata.name);
        if is_listed { Ok(()) } else { api.delete(&vault::path(&metadata.name)) }
    };
    api.list(&secrets, forget).map(drop)
}

/// Returns the Secret that lists them, which must come last.
fn store_bundles(api: &Api, addons: &[Packed], purge: Vec<AddonName>) -> Result<serde_json::Value> {
    for Packed { digest, gzip, .. } in addons {
        let mut secret = vault::secret_of_gzip(&bundle_name(*digest), gzip);
        secret["metadata"]["labels"] = json!({ BUNDLE_LABEL: "" });
        api.apply(&secret)?;
    }
    let listed = |addon: &Packed| Listed { name: addon.name.clone(), digest: addon.digest, block: addon.block };
    vault::secret(LIST, &List { format: FORMAT, addons: addons.iter().map(listed).collect(), purge })
}

fn bundle_name(digest: Digest) -> String {
    format!("addon-{}", digest.hex())
}

pub fn packed(node: &Node, api: &Api) -> Result<Vec<Packed>> {
    let with_bundle = |Listed { name, digest, block }| Ok(Packed { name, digest, block, gzip: load(api, digest)? });
    list(node, api)?.addons.into_iter().map(with_bundle).collect()
}

pub fn bundle(api: &Api, digest: Digest) -> Result<Bundle> {
    gzip::parse(&load(api, digest)?)
}

/// One that was deleted by hand is empty, so that `kiln apply` can still replace it.
fn load(api: &Api, digest: Digest) -> Result<Bytes> {
    Ok(vault::load_gzip(api, &bundle_name(digest))?.unwrap_or(Bytes(Vec::new())))
}

impl Ledger {
    pub fn read(api: &Api) -> Result<Self> {
        let ledger: Self = vault::load(api, LEDGER)?.unwrap_or_default();
        check_format(ledger.format).map(|()| Self { format: FORMAT, ..ledger })
    }

    pub fn write(&self, api: &Api) -> Result<()> {
        api.apply(&vault::secret(LEDGER, self)?)
    }

    /// Lines the entries up with `list`. Those that are off it come last, and the first of them was listed last.
    pub fn follow(&mut self, list: &List) {
        let mut old = std::mem::take(&mut self.entries);
        for listed in &list.addons {
            let found = old.iter().position(|entry| entry.name == listed.name).map(|index| old.remove(index));
            self.entries.push(match found {
                Some(entry) if entry.digest == listed.digest && !entry.is_off_the_list() => entry,
                Some(Entry { wanted, owned, pins, .. }) => Entry { wanted, owned, pins, ..Entry::new(listed) },
                None => Entry::new(listed),
            });
        }
        let (earlier, mut dropped): (Vec<_>, Vec<_>) = old.into_iter().partition(Entry::is_off_the_list);
        dropped.reverse();
        for mut entry in earlier.into_iter().chain(dropped) {
            if !entry.is_off_the_list() || entry.state == AddonState::Removed && list.purge.contains(&entry.name) {
                entry.wanted.clear();
                entry.set(AddonState::Removing, None);
            }
            self.entries.push(entry);
        }
    }
}

/// As of the newest list, even before the leader has seen it.
pub fn statuses(api: &Api) -> Result<Vec<AddonStatus>> {
    let list = read_list(api)?.context("the cluster has no list of addons yet")?;
    let mut ledger = Ledger::read(api)?;
    ledger.follow(&list);
    Ok(ledger.entries.into_iter().map(|Entry { name, state, cause, .. }| AddonStatus { name, state, cause }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(addons: &[(&str, &str)]) -> List {
        let listed = |(name, bundle): &(&str, &str)| Listed {
            name: name.parse().unwrap(),
            digest: Digest::of(bundle),
            block: false,
        };
        List { format: FORMAT, addons: addons.iter().map(listed).collect(), purge: Vec::new() }
    }

    fn states(ledger: &Ledger) -> String {
        ledger.entries.iter().map(|entry| format!("{} {}", entry.name, entry.state)).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_changed_addon_starts_over_and_dropped_ones_go_in_reverse() {
        let mut ledger = Ledger::default();
        ledger.follow(&list(&[("a", "1"), ("b", "1"), ("c", "1"), ("d", "1")]));
        ledger.entries.iter_mut().for_each(|entry| entry.set(AddonState::Healthy, None));
        for _ in 0..2 {
            ledger.follow(&list(&[("d", "1"), ("a", "2")]));
            assert_eq!(states(&ledger), "d healthy, a waiting, c removing, b removing");
        }
        ledger.follow(&list(&[("b", "1")]));
        assert_eq!(states(&ledger), "b waiting, c removing, a removing, d removing");
    }
}
