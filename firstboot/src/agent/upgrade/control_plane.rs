//! Moves a control plane's pods to another release's versions, while the node goes on running its own.
//!
//! Those versions are kept on state, with their kubeadm and their images, so no later boot takes them back. The agent's
//! usual steps then make the pods, with that kubeadm.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::{file, retry::retry};
use kiln_spec::{
    digest::Digest,
    release::{Contents, IMAGE_ARCHIVE, LayerKind, Manifest},
    upgrade::{Part, Versions},
};

use super::slots::{self, Extent, Slots};
use crate::agent::{
    host::images,
    kube::{addons, control_plane, etcd},
    node::{Agent, Node},
    progress::say,
    state::{Attempt, remove_if_there},
};

/// Each under its version.
const KUBEADMS: &str = "/var/lib/kiln/kubeadm";
const KUBEADM: &str = "usr/bin/kubeadm";

impl Agent {
    /// The running release, as far as the control plane has not been moved apart from it.
    pub fn control_plane(&self) -> Contents {
        let mut contents = self.release.clone();
        if let Some(Versions { kubernetes, images }) = self.state.read(|state| state.control_plane.clone()) {
            contents.kubernetes = kubernetes;
            contents.images.splice(..0, images.into_values());
        }
        contents
    }

    /// The one that goes with the control plane's version.
    pub fn kubeadm(&self) -> PathBuf {
        let version =
            self.control_plane().kubernetes.filter(|version| Some(version) != self.release.kubernetes.as_ref());
        version
            .map(|version| Path::new(KUBEADMS).join(version))
            .filter(|kept| kept.exists())
            .unwrap_or("kubeadm".into())
    }
}

pub fn move_to(node: &Node, release: Digest, part: Part, seconds: u64) -> Result<Option<String>> {
    node.keys()?;
    let slots = Slots::open(node.platform)?;
    let (running, idle) = slots::installed(&slots)?;
    let mut held = [(slots.running, Some(running)), (slots.idle(), idle)].into_iter();
    let found = held.find_map(|(side, slot)| Some((side, slot?.manifest)).filter(|(_, it)| it.root_hash == release));
    let (side, release) = found.context("neither slot has that release")?;
    let before = Versions::of(&node.control_plane());
    let wanted = before.with(part, &Versions::of(&release.contents));
    node.between_passes(|| {
        let layers = slots.layers(side, &release)?;
        if part == Part::Servers {
            keep_kubeadm(&slots, &release, &layers)?;
        }
        import(node, &slots, &release, &layers, &wanted)?;
        say("moving the control plane");
        node.state.update(|state| {
            state.control_plane = Some(wanted);
            state.control_plane_attempt = Some(Attempt { before, seconds });
        })
    })?;
    settle(node.agent)
}

fn keep_kubeadm(slots: &Slots, release: &Manifest, layers: &[Extent]) -> Result<()> {
    let kept = Path::new(KUBEADMS).join(release.contents.kubernetes.as_ref().context("the release has no Kubernetes")?);
    let copy = |files: &Path| {
        let Ok(mut program) = fs::File::open(files.join(KUBEADM)) else { return Ok(false) };
        file::write_with(&kept, 0o755, |to| Ok(std::io::copy(&mut program, to).map(|_| true)?))
    };
    for (_, layer) in release.layers.iter().zip(layers).rev().filter(|(layer, _)| layer.kind == LayerKind::Root) {
        if kept.exists() || slots.with_layer(layer, copy)? {
            return Ok(());
        }
    }
    bail!("{} has no /{KUBEADM}", release.label())
}

fn import(node: &Node, slots: &Slots, release: &Manifest, layers: &[Extent], wanted: &Versions) -> Result<()> {
    let archives = release.layers.iter().zip(layers).filter(|(layer, _)| layer.kind == LayerKind::Image);
    for (name, (_, layer)) in release.contents.images.iter().zip(archives) {
        // One that is there under its name is in use, or was the running release's to bring.
        if wanted.images.values().any(|image| image == name)
            && node.state.read(|state| !state.images.contains_key(name))
        {
            say(format_args!("importing {name}"));
            slots.with_layer(layer, |files| images::load(node, name, files.join(IMAGE_ARCHIVE)))?;
        }
    }
    Ok(())
}

/// Waits until the attempt, if there is one, has worked, and else takes it back and says why.
pub fn settle(agent: &'static Agent) -> Result<Option<String>> {
    let Some(Attempt { before, seconds }) = agent.state.read(|state| state.control_plane_attempt.clone()) else {
        return Ok(None);
    };
    let limit = Duration::from_secs(seconds);
    let moves_etcd = Versions::of(&agent.control_plane()).etcd() != before.etcd();
    let Err(error) = retry(limit, || check(&agent.node())) else {
        // A control plane that is replaced from now on must not come up in the old version.
        let node = agent.node();
        retry(limit, || addons::refresh(&node, &node.api()?, "kubeadm"))?;
        return agent.state.update(|state| state.control_plane_attempt = None).map(|()| None);
    };
    // The new etcd may have changed its data beyond what the old one reads.
    let stays = moves_etcd && etcd::check_health(&agent.node(), agent.ip()?).is_ok();
    agent.between_passes(|| {
        agent.state.update(|state| {
            state.control_plane_attempt = None;
            state.control_plane = if stays { state.control_plane.take() } else { Some(before) };
        })
    })?;
    if stays {
        return Ok(Some(format!(
            "the new etcd runs, but the control plane is not healthy after {seconds} s: {error:#}"
        )));
    }
    say("taking the control plane back");
    let back = retry(limit.max(Duration::from_mins(5)), || check(&agent.node()));
    let back = if back.is_ok() { "went back to its old version" } else { "was taken back, and is still not healthy" };
    Ok(Some(format!("the control plane {back}; after {seconds} s in the new one, {error:#}")))
}

fn check(node: &Node) -> Result<()> {
    let report = node.progress.report(node.pass);
    ensure!(report.is_done, "step {}: {}", report.step, report.error.as_deref().unwrap_or("it did not end"));
    control_plane::check_pods(node)?;
    etcd::check_health(node, node.ip()?)
}

/// Deletes the kubeadms that the control plane has no use for.
pub fn tidy(node: &Node) -> Result<()> {
    let needed = node.control_plane().kubernetes.unwrap_or_default();
    let kept = fs::read_dir(KUBEADMS).into_iter().flatten().flatten();
    kept.filter(|file| file.file_name() != *needed).try_for_each(|file| remove_if_there(file.path()))
}
