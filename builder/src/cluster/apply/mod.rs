//! Carries a changed cluster file to the running nodes.
//!
//! Nodes change in waves, most of them of one node, and the first failure stops the run. The cluster records the new settings last, so a
//! node that comes back by itself never fetches settings that another could not take.

mod plan;

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::retry::retry;
use kiln_spec::{
    api::{self, Applied, CONFIRM_SECONDS, Commit, Effect, Reason, Record, Request},
    metadata::{MAX_BYTES, NodeSettings},
    name::{AddonName, NodeName, Role},
    status::Status,
};
use plan::{Outlook, Plan};

use super::{
    Consent, Fleet, Node,
    addons::Handover,
    fleet::{all_at_once, refusal},
    ledger::Ledger,
    lock,
    secrets::Origin,
    status::Report,
};
use crate::progress;

/// How long a node may take to be Ready again.
const RECOVERY: Duration = Duration::from_mins(5);

pub struct Options {
    pub dry_run: bool,
    /// In place of the ledger's.
    pub revision: Option<u64>,
    /// Go on without the lock if Kubernetes is down, to take back the change that stopped it.
    pub force: bool,
    /// Addons off the list, whose data is deleted too.
    pub purge: Vec<AddonName>,
    pub consent: Consent,
}

/// The plan goes to `out`.
pub fn run(fleet: &Fleet, options: &Options, out: &mut impl Write) -> Result<()> {
    let report = Report::gather(fleet)?;
    let record = match fleet.ask_member::<Record>(&Request::Record) {
        Err(error) if refusal(&error) == Some(Reason::Unavailable) && report.statuses().next().is_some() => {
            ensure!(
                options.force,
                "{error:#}\nhint: to mend the cause, `--force` changes nodes without the cluster's lock"
            );
            None
        }
        record => Some(record?),
    };
    let mut ledger = fleet.site.ledger.read()?;
    let own = options.revision.unwrap_or(ledger.revision);
    let highest = report.statuses().map(|status| status.generation).max().unwrap_or(0);
    let current = record.as_ref().map_or(highest, |record| record.revision);
    // A run that stopped halfway leaves nodes one ahead of the cluster. After a restore they may be further ahead.
    lock::check_fresh(fleet, own, current.max(highest.saturating_sub(1)))?;
    // After a run that stopped before its commit, or a restore, the nodes may need nothing and the record still does.
    let is_record_behind = ledger.revision.max(highest) > current;
    ledger.revision = (ledger.revision.max(current) + 1).max(highest);
    ledger.taken_over |= fleet.site.origin() == Origin::Adopted && has_only_our_members(fleet, &report);
    for (name, &revision) in record.iter().flat_map(|record| &record.roster.removed) {
        ledger.removed.entry(name.clone()).and_modify(|own| *own = revision.max(*own)).or_insert(revision);
    }

    let held: Option<Vec<_>> = record.as_ref().map(|_| fleet.ask_member(&Request::Addons)).transpose()?;
    let addons = Handover::plan(&fleet.site, &report, held.as_deref(), &options.purge)?;
    let run = Run { fleet, report, ledger, addons };
    if record.is_some() && !options.dry_run && matches!(options.consent, Consent::Ask(_)) {
        // A second operator is told before the plan, but nobody holds the lock while they read one.
        lock::holding(fleet, "apply", current, |_| Ok(()))?;
    }
    let mut plan = run.plan(record.as_ref())?;
    plan.record_differs |= is_record_behind || !run.addons.is_empty();
    write!(out, "{}{plan}", run.addons)?;
    plan.check()?;
    if options.dry_run {
        return Ok(());
    }
    if plan.is_empty() {
        return run.save(current);
    }
    options.consent.obtain("Apply these changes?")?;
    if record.is_some() {
        lock::holding(fleet, "apply", current, |token| run.change_nodes(&plan).and_then(|()| run.commit(token)))?;
    } else {
        run.change_nodes(&plan)?;
        let back = || fleet.ask_member::<Record>(&Request::Record);
        retry(RECOVERY, back).context("the nodes have their new settings, but the cluster could not record them")?;
        lock::holding(fleet, "apply", own, |token| run.commit(token))?;
    }
    if let Some(names) = plan.nodes_with(Effect::Reboot) {
        progress::say(format_args!("reboot these nodes, one at a time: {names}"));
    }
    fleet.site.say_changed(&format!("applied revision {}", run.ledger.revision));
    Ok(())
}

/// Whether every etcd member, and so every API server, is a Kiln node.
fn has_only_our_members(fleet: &Fleet, report: &Report) -> bool {
    let ours = |name: &str| report.statuses().any(|status| status.name.as_str() == name && status.ready);
    let mut members = report.statuses().flat_map(|status| &status.etcd_members).peekable();
    fleet.site.cluster.control_planes().any(|node| ours(node.name.as_str()))
        && members.peek().is_some()
        && members.all(|member| ours(&member.name))
}

struct Run<'a> {
    fleet: &'a Fleet,
    /// From before the run.
    report: Report,
    /// As it will be afterwards.
    ledger: Ledger,
    addons: Handover,
}

impl Run<'_> {
    /// Control planes first.
    fn nodes(&self) -> Vec<(&Node, Option<&Status>)> {
        let statuses = self.report.nodes.iter().map(|row| row.status().filter(|status| !self.fleet.is_removed(status)));
        let mut nodes: Vec<_> = self.fleet.site.cluster.nodes.iter().zip(statuses).collect();
        nodes.sort_by_key(|(node, _)| node.role != Role::ControlPlane);
        nodes
    }

    fn record(&self) -> Record {
        let (site, ledger) = (&self.fleet.site, &self.ledger);
        Record {
            format: api::FORMAT,
            revision: ledger.revision,
            cluster: site.cluster_settings(ledger),
            roster: site.roster(ledger),
        }
    }

    fn plan(&self, held: Option<&Record>) -> Result<Plan> {
        let outlook = |(node, status): &(&Node, Option<&Status>)| {
            // Also for an absent node: a secret that is missing must stop the run before it starts.
            let settings = self.fleet.site.settings(node, &self.ledger)?;
            let ask = |_| self.fleet.agent(&node.name)?.call(&Request::Plan(settings.into()));
            let changes = status.map(ask).transpose().with_context(|| node.name.to_string())?;
            Ok((node.name.clone(), changes.map_or(Outlook::Absent, Outlook::Changes)))
        };
        let wanted = self.record();
        let held = held.unwrap_or(&wanted);
        let only_in = |one: &Record, other: &Record| -> Vec<NodeName> {
            one.roster.nodes.keys().filter(|name| !other.roster.nodes.contains_key(name)).cloned().collect()
        };
        let dropped = only_in(held, &wanted);
        for name in &dropped {
            // The name may have been given to a new machine since it was removed.
            let is_back = || self.fleet.status(name).is_ok_and(|status| !self.fleet.is_removed(&status));
            ensure!(
                self.ledger.removed.contains_key(name) && !is_back(),
                "{name} is in the cluster, and not in {}\nhint: list it again, or first run `kiln remove {name}`",
                self.fleet.site.paths.file.display()
            );
        }
        Ok(Plan {
            nodes: all_at_once(&self.nodes(), outlook)?.into_iter().collect::<Result<_>>()?,
            added: only_in(&wanted, held),
            dropped,
            record_differs: (&held.cluster, &held.roster) != (&wanted.cluster, &wanted.roster),
        })
    }

    fn change_nodes(&self, plan: &Plan) -> Result<()> {
        let nodes = self.nodes();
        let change = |&index: &usize| {
            let (node, before) = nodes[index];
            let changed = progress::step(format_args!("changing {}", node.name), || self.change(node, before));
            changed.with_context(|| node.name.to_string())
        };
        for wave in plan.waves(self.fleet.site.cluster.control_planes().count()) {
            let failed = "the run stopped\nhint: the remaining nodes were left alone; mend the cause or the file, and apply again";
            all_at_once(&wave, change)?.into_iter().collect::<Result<()>>().context(failed)?;
        }
        Ok(())
    }

    fn change(&self, node: &Node, before: Option<&Status>) -> Result<()> {
        let settings = self.fleet.site.settings(node, &self.ledger)?;
        let applied: Applied = self.fleet.agent(&node.name)?.call(&Request::Apply(settings.into()))?;
        if applied.on_trial {
            self.confirm(node)?;
        }
        let ready = || {
            let status = self.fleet.status(&node.name)?;
            ensure!(status.ready, "it is no longer Ready: {}", status.error.unwrap_or(status.kubernetes.detail));
            Ok(())
        };
        if before.is_some_and(|before| before.ready) { retry(RECOVERY, ready) } else { Ok(()) }
    }

    fn confirm(&self, node: &Node) -> Result<()> {
        let confirm = || {
            self.fleet.look_again();
            let agent = match self.fleet.host(&node.name) {
                Some(host) => self.fleet.agent_at(&node.name, host.clone())?,
                None => self.fleet.agent(&node.name)?,
            };
            agent
                .with_patience(Duration::from_secs(5))
                .call::<()>(&Request::Confirm { generation: self.ledger.revision })
        };
        let Err(error) = retry(Duration::from_secs(CONFIRM_SECONDS), confirm) else { return Ok(()) };
        let is_back = || {
            self.fleet.look_again();
            self.fleet.status(&node.name)
        };
        match retry(Duration::from_secs(CONFIRM_SECONDS), is_back) {
            Ok(_) => bail!("the new network settings cut it off, so it took them back ({error:#})"),
            Err(_) => {
                bail!("the new network settings cut it off, and it has not come back yet; a reboot takes them back")
            }
        }
    }

    fn commit(&self, token: &str) -> Result<()> {
        let send = |nodes: Vec<NodeSettings>| {
            let commit = Request::Commit(Commit { token: token.into(), record: self.record(), nodes }.into());
            self.fleet
                .ask_member::<()>(&commit)
                .context("the nodes have their new settings, but the cluster could not record them")
        };
        let (mut batch, mut size) = (Vec::new(), 0);
        for node in &self.fleet.site.cluster.nodes {
            if size > MAX_BYTES / 16 {
                send(std::mem::take(&mut batch))?;
                // From the first commit on, the cluster is at the new revision.
                self.save(self.ledger.revision)?;
                size = 0;
            }
            let settings = self.fleet.site.node_settings(node)?;
            size += serde_json::to_vec(&settings)?.len();
            batch.push(settings);
        }
        send(batch)?;
        self.save(self.ledger.revision)?;
        self.addons.send(self.fleet, token)
    }

    fn save(&self, revision: u64) -> Result<()> {
        self.fleet.site.ledger.update(|ledger| {
            ledger.clone_from(&self.ledger);
            ledger.revision = revision;
        })
    }
}
