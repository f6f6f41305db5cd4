//! A slot's trial: it has one boot in which to become Ready. Whatever ends that boot, the other slot starts next.

use std::{fs, path::Path, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use kiln_spec::{digest::Digest, esp::BOOTLOADER, release::Manifest, upgrade::Verdict};

use super::slots::{self, Extent, NEXT_BOOTLOADER, Slots};
use crate::{
    agent::{
        api::status,
        node::{Agent, Node},
        progress::say,
        state::{self, remove_if_there},
    },
    boot::trial::{self, FOLDER, Note},
};

const GLANCE: Duration = Duration::from_secs(1);

/// All of state that the note needs is below the root.
fn root() -> &'static Path {
    Path::new("/")
}

/// Has the next boot try the idle slot.
pub fn begin(node: &Node, release: Digest, seconds: u64) -> Result<()> {
    let slots = Slots::open(node.platform)?;
    let (running, idle) = slots::installed(&slots)?;
    ensure!(running.verdict == Verdict::Good, "{} is still on trial", node.name());
    let idle = idle.filter(|idle| idle.manifest.root_hash == release).context("the idle slot has another release")?;
    remove_if_there(root().join(FOLDER))?;
    Note { release, seconds: seconds.max(1), problem: None }.write(root())?;
    slots.esp(true)?.add_entry(slots.idle(), &idle.manifest, Some(1))?;
    say(format_args!("restarting to try {}", idle.manifest.label()));
    Ok(())
}

/// If this boot is on trial, marks it good once the node is Ready, and until then notes why it is not.
pub fn judge(agent: &'static Agent) {
    let Some(mut note) = Note::read(root()) else { return trial::end() };
    loop {
        let outcome = see_through(&agent.node(), &mut note);
        let is_over = outcome.is_ok();
        agent.progress.note("ending the trial", outcome);
        if is_over {
            return trial::end();
        }
        thread::sleep(GLANCE);
    }
}

/// Returns when the trial is over, or there is none.
fn see_through(node: &Node, note: &mut Note) -> Result<()> {
    let slots = Slots::open(node.platform)?;
    let (running, _) = slots::installed(&slots)?;
    if running.manifest.root_hash != note.release {
        return Ok(());
    }
    if running.verdict != Verdict::Good {
        while let Some(problem) = problem(&node.agent.node()) {
            if note.problem.as_ref() != Some(&problem) {
                note.problem = Some(problem);
                note.write(root())?;
            }
            thread::sleep(GLANCE);
        }
        // First, so that it cannot strike while the entry is renamed.
        trial::end();
        slots.esp(true)?.set_tries(slots.running, None)?;
        say(format_args!("{} is good", running.manifest.label()));
    }
    trial::end();
    take_bootloader(&slots, &running.manifest)?;
    remove_if_there(root().join(FOLDER))?;
    state::sync()
}

fn problem(node: &Node) -> Option<String> {
    let report = node.progress.report(node.pass);
    if !report.is_done {
        let why = report.error.as_deref().and_then(|error| error.lines().next()).unwrap_or("it did not end");
        return Some(format!("step {}: {why}", report.step));
    }
    let status = status::gather(node);
    let ill = [Some(status.kubernetes), status.etcd].into_iter().flatten().find(|health| !health.healthy);
    ill.map(|health| health.detail)
}

fn take_bootloader(slots: &Slots, release: &Manifest) -> Result<()> {
    let esp = slots.esp(true)?;
    if Extent::whole(esp.at(NEXT_BOOTLOADER), release.bootloader).check().is_ok() {
        fs::rename(esp.at(NEXT_BOOTLOADER), esp.at(BOOTLOADER)).context("cannot replace the boot loader")?;
    }
    esp.sync()
}
