//! containerd, and its containers.

use std::{process::Command, time::Duration};

use anyhow::{Result, ensure};
use kiln_plumbing::{process::Run, retry::retry};
use kiln_spec::image::named;

use super::{
    containerd_config, proxy, registries,
    systemd::{self, Service},
};
use crate::agent::node::Node;

pub const SOCKET: &str = "unix:///run/containerd/containerd.sock";

const UNIT: &str = "containerd.service";

pub fn start(node: &Node) -> Result<()> {
    let variables = proxy::variables(&node.metadata.settings, &node.link());
    let environment = systemd::environment(variables.iter().map(|(name, value)| (*name, value.as_str())));
    let pause = named(&node.release.images, "pause").map(|pause| node.cluster().moved(pause));
    let config = containerd_config::text(pause, node.platform.restricts_oom_score(), &containerd_config::of_layers()?);
    let config = config + &registries::configure(node)?;
    let files = vec![("/etc/containerd/config.toml", 0o600, config), ("/etc/kiln/proxy.env", 0o600, environment)];
    Service { unit: UNIT, files }.run()
}

/// Ends every container. The kubelet must have been stopped.
pub fn kill_containers() -> Result<()> {
    if !systemd::is_active(UNIT) {
        return Ok(());
    }
    retry(Duration::from_mins(2), || {
        let tasks = ctr(&["tasks", "list"])?;
        let running = tasks.lines().filter(|row| row.contains("RUNNING"));
        let running: Vec<&str> = running.filter_map(|row| row.split_whitespace().next()).collect();
        for task in &running {
            // It may have ended by itself. `--all` alone can leave a pod's sandbox running.
            ctr(&["tasks", "kill", "--all", "--signal", "KILL", task]).ok();
            ctr(&["tasks", "kill", "--signal", "KILL", task]).ok();
        }
        ensure!(running.is_empty(), "{} containers still run", running.len());
        Ok(())
    })
}

pub(super) fn ctr(arguments: &[&str]) -> Result<String> {
    Command::new("ctr").args(["--namespace", "k8s.io"]).args(arguments).run()
}
