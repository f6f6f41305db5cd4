//! Snapshots of etcd: with the secrets, all that a cluster needs to come back.

use std::{
    fs::File,
    io::{Read, Seek},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::file;
use kiln_spec::{
    api::Request,
    digest::Digest,
    name::{NodeName, Role},
    status::{Standing, Status},
};

use super::{Consent, Fleet, fleet::all_at_once, status::Report};
use crate::progress;

/// Takes it from a healthy member if there is one, since a member that is cut off may be behind.
pub fn backup(fleet: &Fleet, output: &Path) -> Result<()> {
    let report = Report::gather(fleet)?;
    let members = report.statuses().filter(|status| status.standing == Standing::Member && !fleet.is_removed(status));
    let member =
        members.filter_map(|status| Some((&status.name, status.etcd.as_ref()?))).min_by_key(|(_, etcd)| !etcd.healthy);
    let (name, etcd) = member.context("no control plane that holds the cluster answers\nhint: see `kiln status`")?;
    if !etcd.healthy {
        progress::warn(format_args!("no etcd member is healthy, so {name}'s may lack the last changes"));
    }
    file::write_with(output, 0o600, |snapshot| {
        fleet.agent(name)?.download(&Request::Backup, snapshot).with_context(|| name.to_string())?;
        check(snapshot)
    })?;
    progress::say(format_args!("wrote {} from {name}; keep it with a copy of the secrets", output.display()));
    Ok(())
}

pub struct Restore {
    /// The control plane that starts the restored cluster. Else the first that answers.
    pub node: Option<NodeName>,
    /// Replace the data of control planes that hold a cluster.
    pub force: bool,
    pub consent: Consent,
}

pub fn restore(fleet: &Fleet, snapshot: &Path, options: &Restore) -> Result<()> {
    check(&mut file::open(snapshot)?).with_context(|| snapshot.display().to_string())?;
    let report = Report::gather(fleet)?;
    let answering = report.statuses().filter(|status| status.role == Role::ControlPlane && !fleet.is_removed(status));
    let answering: Vec<_> = answering.collect();
    let first = answering.iter().find(|status| options.node.as_ref().is_none_or(|name| *name == status.name));
    let first = &first
        .with_context(|| {
            let who = options
                .node
                .as_ref()
                .map_or("no control plane answers".into(), |name| format!("{name} is no control plane that answers"));
            format!("{who}\nhint: start the control planes, each with a new `kiln seed`, and see `kiln status`")
        })?
        .name;

    let holding = answering.iter().filter(|status| matches!(status.standing, Standing::Member | Standing::Founding));
    let holding: Vec<_> = holding.map(|status| &status.name).collect();
    let list = |names: &[&NodeName]| names.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    ensure!(
        options.force || holding.is_empty(),
        "the cluster still has data on {}, and all that is newer than the snapshot would be lost\nhint: if that is what \
         you want, give `--force`",
        list(&holding)
    );
    let names = fleet.site.cluster.control_planes().map(|node| &node.name);
    let silent: Vec<_> = names.filter(|name| report.statuses().all(|status| status.name != **name)).collect();
    if !silent.is_empty() {
        progress::warn(format_args!("no answer from {}: wipe them before they start again", list(&silent)));
    }
    let question = format!("Start the cluster anew on {first}, as it was in {}?", snapshot.display());
    options.consent.obtain(&question)?;

    let agent = fleet.agent(first)?;
    if !holding.is_empty() {
        agent.upload(&Request::CheckSnapshot, &mut file::open(snapshot)?).with_context(|| first.to_string())?;
        progress::step("stopping the control planes", || stand_down(fleet, &answering))?;
    }
    let request = Request::Restore { force: options.force };
    progress::step(format_args!("restoring on {first}"), || agent.upload(&request, &mut file::open(snapshot)?))?;
    fleet.site.ledger.update(|ledger| ledger.founded = true)?;
    progress::say("the other control planes now join it: see `kiln status --wait`, and then run `kiln apply`");
    Ok(())
}

/// All at once, since each answers only when no API server is left.
fn stand_down(fleet: &Fleet, control_planes: &[&Status]) -> Result<()> {
    let stop = |status: &&Status| {
        fleet.agent(&status.name)?.call::<()>(&Request::StandDown).with_context(|| status.name.to_string())
    };
    all_at_once(control_planes, stop)?.into_iter().collect()
}

/// etcd ends a snapshot with the SHA-256 of all that comes before.
fn check(snapshot: &mut File) -> Result<()> {
    snapshot.rewind()?;
    let length = snapshot.metadata()?.len().saturating_sub(32);
    let (digest, _) = Digest::of_reader(Read::take(&mut *snapshot, length))?;
    let mut stated = Vec::new();
    Read::take(snapshot, 32).read_to_end(&mut stated)?;
    ensure!(length > 0 && stated == digest.0, "this is not a whole etcd snapshot: it does not fit its own checksum");
    Ok(())
}
