//! Takes a cluster to other releases, and back, and wipes its nodes.
//!
//! What is left to do is read from the nodes each time, so the same command goes on where it stopped.

mod plan;
mod reimage;
mod run;
mod targets;

use std::{io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use kiln_spec::{
    api::{self, Record},
    name::{NodeName, Role},
    upgrade::{Inventory, Request, Rollout},
};
pub use plan::Allowed;
use plan::{Plan, Subject};
use run::Run;

use super::{Consent, Fleet, Node, fleet::all_at_once, lock, status::Report};
use crate::{progress, release::Repository};

pub enum Goal {
    /// To the releases that the cluster file names.
    Upgrade { reimage: bool },
    /// To what the nodes ran before the last rollout.
    Rollback,
    /// The selected nodes keep their release.
    Reimage,
}

pub struct Options {
    pub goal: Goal,
    /// With neither nodes nor groups, all.
    pub nodes: Vec<NodeName>,
    pub groups: Vec<String>,
    pub allowed: Allowed,
    pub destroy_volumes: bool,
    pub dry_run: bool,
    pub pace: Pace,
    /// Where the etcd snapshot goes.
    pub snapshot: Option<PathBuf>,
    /// In place of the ledger's.
    pub revision: Option<u64>,
    pub consent: Consent,
}

#[derive(Clone, Copy)]
pub struct Pace {
    /// Of the workers.
    pub max_unavailable: usize,
    /// For a node to become Ready.
    pub trial: Duration,
    pub drain: Duration,
    /// Also delete the pods that a drain would have to keep.
    pub force: bool,
}

impl Options {
    fn selects(&self, node: &Node) -> bool {
        let in_group =
            node.group.as_ref().is_some_and(|group| self.groups.iter().any(|it| it.eq_ignore_ascii_case(group)));
        (self.nodes.is_empty() && self.groups.is_empty()) || self.nodes.contains(&node.name) || in_group
    }

    fn command(&self) -> &'static str {
        match self.goal {
            Goal::Upgrade { .. } => "upgrade",
            Goal::Rollback => "rollback",
            Goal::Reimage => "reimage",
        }
    }
}

/// The cluster as it was found.
struct Survey {
    report: Report,
    record: Record,
    rollout: Rollout,
    nodes: Vec<Subject>,
    /// Selected, and silent.
    absent: Vec<NodeName>,
}

/// The plan goes to `out`.
pub fn run(fleet: &Fleet, options: &Options, out: &mut impl Write) -> Result<()> {
    let repository = &Repository::open(&fleet.site.paths.repository)?;
    let mut survey = survey(fleet, options)?;
    let revision = options.revision.unwrap_or(fleet.site.ledger.read()?.revision);
    lock::check_fresh(fleet, revision, survey.record.revision)?;
    match options.goal {
        Goal::Upgrade { .. } => targets::from_file(&mut survey, &fleet.site.cluster, repository)?,
        Goal::Rollback => targets::from_before(&mut survey, !options.nodes.is_empty())?,
        Goal::Reimage => {}
    }
    let unsigned = options.allowed.unsigned && survey.record.cluster.trusted_keys.is_empty();
    let mut plan = Plan::new(&survey.nodes, &survey.rollout, Allowed { unsigned, ..options.allowed });
    let wipes = reimage::plan(fleet, &survey, &mut plan, options)?;
    let has_work = !plan.steps.is_empty() || !wipes.is_empty();
    let replaced = options.nodes.first().filter(|_| matches!(options.goal, Goal::Reimage));
    if let Some(fault) = plan::etcd_fault(survey.report.statuses(), replaced).filter(|_| has_work) {
        plan.refusals.add("etcd", fault);
    }
    write!(out, "{plan}{wipes}")?;
    survey.absent.iter().try_for_each(|name| writeln!(out, "{name} does not answer, and is left as it is"))?;
    if !has_work {
        writeln!(out, "no node has anything to do")?;
    }
    plan.refusals.check()?;
    if options.dry_run {
        return Ok(());
    }
    if has_work {
        options.consent.obtain("Go on?")?;
    }
    lock::holding(fleet, options.command(), revision, |token| {
        let run = Run::new(fleet, token, options.pace, &survey)?;
        if !plan.steps.is_empty() || wipes.has_control_plane() {
            run.snapshot(options.snapshot.clone())?;
        }
        let stopped =
            format!("the {0} stopped\nhint: once the cause is mended, `kiln {0}` goes on from here", options.command());
        run.roll(&plan, repository, &options.goal).and_then(|()| wipes.carry_out(&run)).context(stopped)
    })?;
    if has_work && matches!(options.goal, Goal::Rollback) {
        progress::say(
            "`kiln upgrade` would go forward again: take the change to the cluster file or the channel back too",
        );
    }
    ensure!(
        survey.absent.is_empty(),
        "{} did not answer\nhint: run this again once they do",
        plan::some(&survey.absent)
    );
    Ok(())
}

fn survey(fleet: &Fleet, options: &Options) -> Result<Survey> {
    let cluster = &fleet.site.cluster;
    options.nodes.iter().try_for_each(|name| cluster.node(name).map(drop))?;
    for group in &options.groups {
        let exists = cluster.nodes.iter().flat_map(|node| &node.group).any(|own| own.eq_ignore_ascii_case(group));
        ensure!(exists, "no node is in a group `{group}`");
    }
    let report = Report::gather(fleet)?;
    let down = "the cluster does not answer, so no node was touched\nhint: see `kiln status`";
    let record = fleet.ask_member(&api::Request::Record).context(down)?;
    let rollout = fleet.ask_member(&api::Request::Upgrade(Request::Rollout))?;
    let mut rows: Vec<_> = cluster.nodes.iter().zip(&report.nodes).map(|(node, row)| (node, row.status())).collect();
    let absent = rows.extract_if(.., |(_, status)| status.is_none()).filter(|(node, _)| options.selects(node));
    let absent = absent.map(|(node, _)| node.name.clone()).collect();
    let present =
        rows.into_iter().filter_map(|(node, status)| Some((node, status.filter(|it| !fleet.is_removed(it))?)));
    let present: Vec<_> = present.map(|(node, status)| (node, status, options.selects(node))).collect();
    let nodes = all_at_once(&present, |&(node, status, is_selected)| {
        let (name, role) = (node.name.clone(), node.role);
        Ok(Subject {
            inventory: inventory(fleet, &name)?,
            name,
            role,
            standing: status.standing,
            target: None,
            is_selected,
        })
    })?;
    let mut nodes: Vec<Subject> = nodes.into_iter().collect::<Result<_>>()?;
    nodes.sort_by_key(|node| node.role != Role::ControlPlane);
    Ok(Survey { report, record, rollout, nodes, absent })
}

fn inventory(fleet: &Fleet, name: &NodeName) -> Result<Inventory> {
    fleet.agent(name)?.call(&api::Request::Upgrade(Request::Inventory)).with_context(|| name.to_string())
}
