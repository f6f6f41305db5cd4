//! Takes a node, live or dead, out of the cluster.

use std::io;

use anyhow::{Result, ensure};
use kiln_spec::{
    api::{Record, Request},
    name::{NodeName, Role},
};

use super::{Consent, Fleet, lock, status::Report};
use crate::{document::suggest, progress};

pub struct Options {
    /// In place of the ledger's.
    pub revision: Option<u64>,
    /// Also delete the pods that a drain would have to keep.
    pub force: bool,
    pub consent: Consent,
}

pub fn run(fleet: &Fleet, name: &NodeName, options: &Options) -> Result<()> {
    let site = &fleet.site;
    let others = site.cluster.control_planes().any(|node| node.name != *name);
    ensure!(others, "{name} is the only control plane, and the cluster would end with it\nhint: first add another");
    let report = Report::gather(fleet)?;
    let record: Record = fleet.ask_member(&Request::Record)?;
    let ledger = site.ledger.read()?;
    // A removal that stopped halfway has raised the revision, and can be run again.
    let is_resumed = record.roster.removed.get(name) == Some(&record.revision);
    lock::check_fresh(fleet, options.revision.unwrap_or(ledger.revision) + u64::from(is_resumed), record.revision)?;

    // A node that is not Kiln's, or no longer in the file, is known only to the cluster.
    let members = || report.statuses().flat_map(|status| &status.etcd_members).map(|member| member.name.as_str());
    let seen: Vec<_> = fleet.last_seen(|seen| seen.keys().cloned().collect());
    let listed = site.cluster.nodes.iter().map(|node| &node.name).chain(record.roster.nodes.keys()).chain(&seen);
    let known: Vec<_> = listed.map(NodeName::as_str).chain(members()).collect();
    ensure!(known.contains(&name.as_str()), "the cluster has no node `{name}`{}", suggest(name.as_str(), known));
    let had_keys = members().any(|member| member == name.as_str())
        || record.roster.nodes.get(name).is_some_and(|listing| listing.role == Role::ControlPlane);
    // Afterwards the control planes no longer know where it is.
    let agent = fleet.any_agent(name);

    let etcd = if had_keys { ", remove its etcd member" } else { "" };
    let question = format!("Drain {name}{etcd}, delete its Node and end its access?");
    options.consent.obtain(&question)?;
    let highest = report.statuses().map(|status| status.generation).max().unwrap_or(0);
    let revision = ledger.revision.max(record.revision).max(highest) + 1;
    lock::holding(fleet, "remove", record.revision, |token| {
        let request = Request::Remove { token: token.into(), node: name.clone(), revision, force: options.force };
        fleet.on_member(Some(name), |member| member.download(&request, &mut io::stderr()))?;
        site.ledger.update(|ledger| {
            ledger.revision = revision;
            ledger.removed.insert(name.clone(), revision);
        })?;
        if let Err(error) = agent.and_then(|agent| agent.call::<()>(&Request::Leave)) {
            let cause = error.root_cause().to_string();
            let cause = cause.lines().next().unwrap_or_default();
            progress::warn(format_args!("{name} could not be stopped ({cause}): switch that machine off, or wipe it"));
        }
        Ok(())
    })?;
    if had_keys {
        progress::warn(format_args!("{name} still knows the cluster's CA keys: wipe its disk and its seed"));
    }
    site.say_changed(&format!("removed {name}"));
    if record.roster.nodes.contains_key(name) {
        progress::say(format_args!(
            "to replace it, start a blank machine with a new `kiln seed {name}`; else take it out of {} and run `kiln apply`",
            site.paths.file.display()
        ));
    }
    Ok(())
}
