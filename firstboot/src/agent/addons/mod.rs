//! Keeps the cluster equal to its list of addons. One control plane at a time leads.
//!
//! A round gives each addon whose time has come one turn. A turn waits for nothing that can take long, except helm
//! and hooks, so an addon that fails or is slow holds up only those that it blocks.

mod advance;
pub mod chart;
pub mod health;
mod prune;
pub mod store;
mod turn;

use std::{
    collections::BTreeMap,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use kiln_spec::{addon::AddonState, api::Refusal, digest::Digest, name::AddonName, status::Standing};

use self::{
    store::{Ledger, List, Stage},
    turn::Turn,
};
use super::{
    cluster::lock::{self, ADDONS},
    kube::{client::Api, kinds::Kinds},
    node::{Agent, Node},
    paths::ROOT_KUBECONFIG,
    progress::say,
};

const ROUND: Duration = Duration::from_secs(2);
/// Between looks at an addon that has been healthy.
const GLANCE: Duration = Duration::from_secs(15);
/// Between repairs of what others have changed.
const REPAIR: Duration = Duration::from_mins(2);
const LONGEST_RETRY: Duration = Duration::from_mins(1);

/// When an addon has its next turn, and its next repair. A new leader starts with both.
struct Due {
    /// The bundle, whether it is listed, and whether it is purged.
    task: (Digest, bool, bool),
    turn: Instant,
    repair: Instant,
    retry: Duration,
}

type Schedule = BTreeMap<AddonName, Due>;

pub fn keep(agent: &'static Agent) {
    let (mut schedule, mut worked) = (Schedule::new(), Instant::now());
    loop {
        let node = agent.node();
        let is_able = node.is_control_plane() && node.standing() == Standing::Member;
        let outcome = if is_able && Path::new(ROOT_KUBECONFIG).exists() { lead(&node, &mut schedule) } else { Ok(()) };
        if outcome.is_ok() {
            worked = Instant::now();
        }
        // An API server that starts or restarts is no news.
        if outcome.is_ok() || worked.elapsed() > Duration::from_mins(5) {
            agent.progress.note("keeping the addons", outcome);
        }
        thread::sleep(ROUND);
    }
}

fn lead(node: &Node, schedule: &mut Schedule) -> Result<()> {
    let api = node.api()?;
    let list = store::list(node, &api)?;
    if list.addons.is_empty() && Ledger::read(&api)?.entries.is_empty() {
        return Ok(());
    }
    match lock::take(&api, &ADDONS, &node.machine_id, node.name().as_str()) {
        Err(error) if error.is::<Refusal>() => {
            schedule.clear();
            Ok(())
        }
        taken => taken
            .and_then(|()| lock::extend_during(&api, &ADDONS, &node.machine_id, || round(node, &api, &list, schedule))),
    }
}

fn round(node: &Node, api: &Api, list: &List, schedule: &mut Schedule) -> Result<()> {
    let saved = Ledger::read(api)?;
    let mut turn = Turn { node, api, kinds: Kinds::new(api), ledger: saved.clone(), saved, index: 0 };
    turn.ledger.follow(list);
    schedule.retain(|name, _| turn.ledger.entries.iter().any(|entry| entry.name == *name));
    let mut blocker = None;
    for index in 0..turn.ledger.entries.len() {
        turn.index = index;
        let (listed, entry) = (list.addons.get(index), turn.entry());
        let (name, purge) = (entry.name.clone(), list.purge.contains(&entry.name));
        let fresh = Due {
            task: (entry.digest, listed.is_some(), purge),
            turn: Instant::now(),
            repair: Instant::now(),
            retry: ROUND / 2,
        };
        let due = schedule.remove(&name).filter(|due| due.task == fresh.task).unwrap_or(fresh);
        let due = schedule.entry(name.clone()).or_insert(due);
        match &blocker {
            Some(blocker) if listed.is_some() && entry.stage < Stage::All => {
                entry.set(AddonState::Waiting, Some(format!("it waits until {blocker} is healthy")));
            }
            _ if due.turn <= Instant::now() => take_turn(&mut turn, due, purge),
            _ => {}
        }
        if listed.is_some_and(|listed| listed.block) && turn.entry().stage < Stage::All {
            blocker.get_or_insert(name);
        }
        turn.save()?;
    }
    turn.ledger.entries.retain(|entry| entry.state != AddonState::Removed || !entry.owned.is_empty());
    turn.save()
}

fn take_turn(turn: &mut Turn, due: &mut Due, purge: bool) {
    let before = (turn.entry().state, turn.entry().cause.clone());
    let is_removal = turn.entry().is_off_the_list();
    let repair = due.repair <= Instant::now() || before.0 == AddonState::Failed && turn.entry().stage == Stage::All;
    let was_installed = turn.entry().stage >= Stage::Pruning;
    let outcome = if is_removal { turn.remove(purge) } else { turn.advance(repair) };
    let (entry, now) = (turn.entry(), Instant::now());
    if outcome.is_ok() && (repair || !was_installed) {
        due.repair = now + REPAIR;
    }
    due.retry = if outcome.is_ok() { ROUND / 2 } else { (due.retry * 2).min(LONGEST_RETRY) };
    due.turn = now
        + match entry.state {
            _ if outcome.is_err() => due.retry,
            AddonState::Removed => REPAIR,
            // A repair may be all that it needs.
            AddonState::Failed if before.0 == AddonState::Healthy => Duration::ZERO,
            AddonState::Healthy | AddonState::Failed => GLANCE,
            _ => Duration::ZERO,
        };
    if let Err(error) = outcome {
        entry.set(if is_removal { AddonState::Removing } else { AddonState::Failed }, Some(format!("{error:#}")));
    }
    if (entry.state, &entry.cause) != (before.0, &before.1) {
        let cause = entry.cause.as_ref().map(|cause| format!(": {cause}"));
        say(format_args!("addon {} is {}{}", entry.name, entry.state, cause.unwrap_or_default()));
    }
}
