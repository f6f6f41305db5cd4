//! `kiln-node run`: takes the node through its steps, and then keeps it current.
//!
//! A pass runs every step. Each step looks at what is true and does only what is missing, so the first boot, a boot
//! after a power cut, `kiln apply` and the hourly upkeep are all the same pass.

mod addons;
mod api;
mod change;
mod cluster;
mod console;
mod effects;
mod gpu;
mod host;
mod kube;
mod node;
mod paths;
mod progress;
mod source;
mod state;
mod text;
mod threads;
mod upgrade;

use std::{
    convert::Infallible,
    thread,
    time::{Duration, Instant},
};

pub use addons::chart::{KEEP_COMMAND, mark_data_kept};
use anyhow::Result;
use console::Console;
use kiln_spec::status::Standing;
use node::{Agent, Node};

use crate::{platform::Platform, resolver::resolve_without_modules};

const UPKEEP: Duration = Duration::from_hours(1);
const GLANCE: Duration = Duration::from_secs(10);

pub fn run() -> Result<Infallible> {
    resolve_without_modules();
    let platform = Platform::detect();
    let mut console = Console::new(platform);
    let agent: &'static Agent = Box::leak(Box::new(source::wait_for_metadata(platform, &mut console)));
    thread::spawn(move || console.follow(agent));
    upgrade::resume(agent);
    api::start(agent)?;
    thread::spawn(move || kube::watch::follow_nodes(agent));
    thread::spawn(move || addons::keep(agent));
    thread::spawn(move || gpu::watch(agent));
    thread::spawn(move || cluster::vip::track_health(agent));
    loop {
        let (turn, node) = agent.next_pass();
        let finished = pass(&node).is_ok();
        drop(turn);
        if finished {
            agent.progress.finish(node.pass);
            idle(&node);
        }
    }
}

/// Fails only when it is interrupted: a step that fails is tried again.
fn pass(node: &Node) -> Result<()> {
    node.step("network", host::network::configure)?;
    if node.standing() == Standing::Removed {
        return node.step("removed", cluster::leave::stay_down);
    }
    node.step("clock", host::clock::set)?;
    node.step("disks", host::data_disks::mount)?;
    node.step("files", host::files::write)?;
    node.step("ssh", host::ssh::configure)?;
    node.step("settings", cluster::settings::catch_up)?;
    node.step("pre-hooks", host::hooks::run_pre)?;
    node.step("preflight", host::preflight::check)?;
    node.step("gpu", gpu::prepare)?;
    if node.is_control_plane() {
        node.steps_at_once([
            ("containerd", host::images::start_containerd),
            ("certificates", kube::control_plane::certify),
        ])?;
        node.step("vip", cluster::vip::configure)?;
        // This kubelet hears of no other pod before its own API server runs, so it cannot miss an image.
        node.steps_at_once([("etcd", cluster::enter::as_control_plane), ("images", host::images::preload)])?;
        node.step("control-plane", kube::control_plane::start)?;
        node.step("endpoint", cluster::redirect::settle)?;
        node.step("addons", kube::addons::install)?;
    } else {
        node.step("containerd", host::containerd::start)?;
        node.step("images", host::images::preload)?;
        node.step("join", cluster::enter::as_worker)?;
    }
    node.step("ready", kube::kubelet::wait_until_ready)?;
    node.step("post-hooks", host::hooks::run_post)
}

/// Returns when the next pass is due.
fn idle(node: &Node) {
    let since = Instant::now();
    while since.elapsed() < UPKEEP && node.pause(GLANCE).is_ok() {
        if !node.link().addresses.into_iter().all(host::network::is_local)
            || cluster::redirect::is_due(node, since.elapsed())
        {
            return;
        }
    }
}
