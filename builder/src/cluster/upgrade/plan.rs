//! What a rollout would do to each node, and why it must not. Facts go in, and a plan comes out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use kiln_spec::{
    digest::Digest,
    name::{NodeName, Role},
    release::{Blob, Manifest},
    slot::Slot,
    status::{Standing, Status},
    upgrade::{Inventory, Offer, Part, Rollout, Verdict, Versions, minor},
};

use crate::release::Release;

/// How many minors a kubelet may lie behind the API servers.
const KUBELET_SKEW: u64 = 3;

pub struct Target {
    pub manifest: Manifest,
    /// Where it comes from. A rollback has only the node's own slot.
    pub source: Option<Source>,
}

pub struct Source {
    pub release: Release,
    pub offer: Offer,
    /// By a key that the cluster trusts.
    pub is_signed: bool,
}

/// A node that answers.
pub struct Subject {
    pub name: NodeName,
    pub role: Role,
    pub inventory: Inventory,
    pub standing: Standing,
    /// A control plane that is not selected has one too, since it may have to follow the others.
    pub target: Option<Arc<Target>>,
    pub is_selected: bool,
}

/// What the user has asked for, of what is refused otherwise.
#[derive(Clone, Copy, Default)]
pub struct Allowed {
    pub unsigned: bool,
    pub dropped_layers: bool,
    pub retry: bool,
}

pub struct Step<'a> {
    pub node: &'a Subject,
    pub target: &'a Target,
    /// For the first pass.
    pub parts: Vec<Part>,
    /// Whether it starts its other slot, in the second.
    pub restarts: bool,
}

#[derive(Default)]
pub struct Plan<'a> {
    /// Control planes first.
    pub steps: Vec<Step<'a>>,
    /// Each reason, with the nodes that it holds for.
    pub refusals: Refusals,
}

#[derive(Default)]
pub struct Refusals(BTreeMap<String, Vec<String>>);

impl Refusals {
    pub fn add(&mut self, who: impl fmt::Display, reason: impl Into<String>) {
        self.0.entry(reason.into()).or_default().push(who.to_string());
    }

    pub fn check(&self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let line = |(reason, names): (&String, &Vec<String>)| {
            format!("\n  {}: {}", some(names), reason.replace('\n', "\n    "))
        };
        bail!("this is refused, and no node was touched:{}", self.0.iter().map(line).collect::<String>())
    }
}

/// A list that stays short.
pub fn some(names: &[impl ToString]) -> String {
    const SHOWN: usize = 8;
    let shown = names.iter().take(SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

impl Step<'_> {
    pub fn release(&self) -> Digest {
        self.target.manifest.root_hash
    }

    /// Whether the idle slot must be written. A rebuilt draft can differ in its UKI alone.
    pub fn writes(&self) -> bool {
        self.node.inventory.holding(self.release()).is_none_or(|slot| slot.manifest.uki != self.target.manifest.uki)
    }

    /// What the node must be sent.
    pub fn lacking(&self) -> Vec<Blob> {
        let needed = if self.writes() { self.target.manifest.for_node() } else { Vec::new() };
        needed.into_iter().filter(|blob| !self.node.inventory.blobs.contains(&blob.digest)).collect()
    }

    /// What its control plane runs, and is to run.
    pub fn versions(&self) -> Option<(&Versions, Versions)> {
        Some((self.node.control_plane()?, Versions::of(&self.target.manifest.contents)))
    }
}

impl Subject {
    /// Only a member's runs.
    fn control_plane(&self) -> Option<&Versions> {
        self.inventory.control_plane.as_ref().filter(|_| self.standing == Standing::Member)
    }

    /// Whether its control plane is to run another minor of Kubernetes.
    pub fn changes_minor(&self) -> bool {
        let pair = self.control_plane().zip(self.target.as_ref());
        pair.is_some_and(|(own, target)| minor(own.kubernetes.as_deref()) != minor(kubernetes(&target.manifest)))
    }

    pub fn running(&self) -> &Manifest {
        &self.inventory.running.manifest
    }
}

pub fn kubernetes(release: &Manifest) -> Option<&str> {
    release.contents.kubernetes.as_deref()
}

impl<'a> Plan<'a> {
    pub fn new(nodes: &'a [Subject], rollout: &Rollout, allowed: Allowed) -> Self {
        // No kubelet may be newer than any API server, so those take a minor together.
        let leads = nodes.iter().any(|node| node.is_selected && node.role == Role::ControlPlane);
        let mut plan = Self::default();
        for node in nodes.iter().filter(|node| node.is_selected || (leads && node.changes_minor())) {
            let Some(target) = &node.target else { continue };
            let mut step = Step { node, target, parts: Vec::new(), restarts: false };
            step.restarts = node.is_selected && (step.writes() || node.running().root_hash != step.release());
            if let Some((own, wanted)) = step.versions() {
                step.parts =
                    [Part::Servers, Part::Etcd].into_iter().filter(|it| own.with(*it, &wanted) != *own).collect();
            }
            let is_unfinished = rollout.away.contains(&node.name) || node.inventory.running.verdict == Verdict::OnTrial;
            if step.restarts || !step.parts.is_empty() {
                for reason in refusals(&step, rollout, allowed) {
                    plan.refusals.add(&node.name, reason);
                }
            } else if !is_unfinished {
                continue;
            }
            plan.steps.push(step);
        }
        plan.steps.sort_by_key(|step| step.node.role != Role::ControlPlane);
        for node in nodes.iter().filter(|node| node.inventory.is_moving) {
            plan.refusals
                .add(&node.name, "its control plane is still moving\nhint: wait until it is Ready or has gone back");
        }
        plan.check_skew(nodes);
        plan
    }

    /// Looks at the cluster as it would be afterwards.
    fn check_skew(&mut self, nodes: &[Subject]) {
        let steps: BTreeMap<_, _> = self.steps.iter().map(|step| (&step.node.name, step)).collect();
        let server = |node: &Subject| {
            let moved = steps.get(&node.name).and_then(|step| kubernetes(&step.target.manifest));
            minor(moved.or(node.control_plane()?.kubernetes.as_deref())).filter(|_| node.control_plane().is_some())
        };
        let servers: BTreeSet<u64> = nodes.iter().filter_map(server).collect();
        let (Some(&oldest), Some(&newest)) = (servers.first(), servers.last()) else { return };
        let moves_servers = self.steps.iter().any(|step| step.parts.contains(&Part::Servers));
        if moves_servers && oldest != newest {
            self.refusals.add("the control planes", "their images have different minors of Kubernetes");
        }
        for node in nodes {
            let wanted = steps.get(&node.name).filter(|step| step.restarts).map(|step| &step.target.manifest);
            if wanted.and_then(|wanted| minor(kubernetes(wanted))).is_some_and(|kubelet| kubelet > oldest) {
                let reason = "its kubelet would be newer than an API server\nhint: upgrade a control plane first";
                self.refusals.add(&node.name, reason);
            }
            if moves_servers && minor(kubernetes(node.running())).is_some_and(|kubelet| kubelet + KUBELET_SKEW < newest)
            {
                self.refusals
                    .add(&node.name, "its kubelet would be too old for the API servers\nhint: upgrade it first");
            }
        }
    }
}

fn refusals(step: &Step, rollout: &Rollout, allowed: Allowed) -> Vec<String> {
    let (Subject { inventory, .. }, Target { manifest: wanted, source }) = (step.node, step.target);
    let (running, label) = (step.node.running(), wanted.label());
    let mut reasons = Vec::new();
    let mut versions = vec![("Kubernetes", kubernetes(running), kubernetes(wanted))];
    let moving = step.versions();
    if let Some((own, wanted)) = &moving {
        versions.push(("Kubernetes", own.kubernetes.as_deref(), wanted.kubernetes.as_deref()));
        versions.push(("etcd", own.etcd(), wanted.etcd()));
    }
    for (what, from, to) in versions {
        let Some((old, new)) = minor(from).zip(minor(to)) else { continue };
        let way = format!("{what} would go from {} to {}", from.unwrap_or_default(), to.unwrap_or_default());
        if new < old {
            reasons.push(format!(
                "{way}, and a minor is never taken back\nhint: only an etcd snapshot from before brings it back"
            ));
        } else if new > old + 1 {
            reasons.push(format!("{way}, which skips a minor\nhint: upgrade to each minor in turn"));
        }
    }
    reasons.dedup();
    if kubernetes(wanted).is_none() {
        reasons.push(format!("{label} has no Kubernetes"));
    }
    if inventory.running.verdict == Verdict::OnTrial {
        reasons
            .push(format!("it is still trying {}\nhint: wait until that is Ready or has fallen back", running.label()));
    }
    let own_failure = inventory.holding(step.release()).and_then(|slot| match &slot.verdict {
        Verdict::Failed(reason) => Some(reason),
        _ => None,
    });
    // A rollback goes to what has run well on this node.
    let known = rollout.failed.get(&step.release()).filter(|_| source.is_some()).or(own_failure);
    if let Some(reason) = known.filter(|_| !allowed.retry) {
        reasons.push(format!("{label} has failed before: {reason}\nhint: `--retry` tries it again"));
    }
    let Some(source) = source else { return reasons };
    if !source.is_signed && !allowed.unsigned {
        reasons.push(format!(
            "{label} is not signed by a key that the cluster trusts\n\
             hint: sign it with a key in `trusted_keys`, which `kiln apply` gives the cluster; where that list is empty, \
             `--allow-unsigned` goes on"
        ));
    }
    if wanted.root_hash == running.root_hash && step.writes() {
        reasons.push(format!("{label} differs from what runs in its boot files alone\nhint: give it another version"));
    }
    let needed = Slot::new(&wanted.layers).map_or(u64::MAX, |slot| slot.size());
    if let Some(room) = inventory.slot_size.filter(|room| *room < needed) {
        let (needed, room) = (HumanBytes(needed), HumanBytes(room));
        reasons.push(format!(
            "{label} takes {needed}, and a slot has {room}\nhint: install the machine again, with a larger `slot_size`"
        ));
    }
    let dropped = Vec::from_iter(&layer_names(running) - &layer_names(wanted));
    if running.name != wanted.name && !dropped.is_empty() && !allowed.dropped_layers {
        reasons.push(format!(
            "{label} is another profile than {}, and lacks the layers {}\nhint: if you mean that, give `--allow-dropped-layers`",
            running.label(),
            dropped.join(", ")
        ));
    }
    reasons
}

/// As the profile lists them.
fn layer_names(release: &Manifest) -> BTreeSet<&str> {
    release.layers.iter().filter_map(|layer| layer.name.split('/').next()).collect()
}

/// Why etcd cannot lose a member for a while, if it cannot. The member `except` is to be replaced anyway.
pub fn etcd_fault<'a>(statuses: impl Iterator<Item = &'a Status>, except: Option<&NodeName>) -> Option<String> {
    let healthy: Vec<&Status> = statuses.filter(|it| it.etcd.as_ref().is_some_and(|etcd| etcd.healthy)).collect();
    let Some(witness) = healthy.first() else { return Some("no member is healthy\nhint: see `kiln status`".into()) };
    let is_fine = |name: &str| healthy.iter().map(|it| &it.name).chain(except).any(|fine| fine.as_str() == name);
    let ill = witness.etcd_members.iter().filter(|member| !member.voting || !is_fine(&member.name));
    let ill: Vec<_> =
        ill.map(|member| if member.name.is_empty() { "one that is joining" } else { &member.name }).collect();
    (!ill.is_empty()).then(|| format!("these members are not healthy: {}\nhint: see `kiln status`", ill.join(", ")))
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut heading = Some("first the control planes' pods, one node at a time:");
        for step in self.steps.iter().filter(|step| !step.parts.is_empty()) {
            let Some((own, wanted)) = step.versions() else { continue };
            let way = |part: &Part| {
                let [from, to] =
                    [own, &wanted].map(|it| if *part == Part::Etcd { it.etcd() } else { it.kubernetes.as_deref() });
                let what = if *part == Part::Etcd { "etcd" } else { "Kubernetes" };
                format!("{what} {} -> {}", from.unwrap_or("-"), to.unwrap_or("-"))
            };
            heading.take().map_or(Ok(()), |heading| writeln!(f, "{heading}"))?;
            writeln!(f, "  {}: {}", step.node.name, step.parts.iter().map(way).collect::<Vec<_>>().join(", "))?;
        }
        let mut heading = Some("drain and restart:");
        for step in self.steps.iter().filter(|step| step.restarts || step.parts.is_empty()) {
            heading.take().map_or(Ok(()), |heading| writeln!(f, "{heading}"))?;
            let (name, from, to) = (&step.node.name, step.node.running().label(), step.target.manifest.label());
            let bytes = HumanBytes(step.lacking().iter().map(|blob| blob.size).sum());
            if step.restarts {
                writeln!(f, "  {name}: {from} -> {to}, {bytes} to send")?;
            } else {
                writeln!(f, "  {name}: has restarted into {to}, and is put back into service")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kiln_spec::{
        release::{Contents, Layer},
        text::Bytes,
        upgrade::Installed,
    };

    use super::*;

    /// `NAME:KUBERNETES`, and more layers after it.
    fn release(text: &str) -> Manifest {
        let mut words = text.split([':', ' ']);
        let (name, version) = (words.next().unwrap().to_owned(), words.next().unwrap().to_owned());
        let etcd = if version.starts_with("1.35") { "3.6.5" } else { "3.5.30" };
        let images = vec![format!("r/kube-apiserver:v{version}"), format!("r/etcd:{etcd}")];
        let mut manifest = Manifest::example(&Contents {
            name,
            kubernetes: Some(version.clone()),
            version,
            images,
            ..Contents::default()
        });
        let base = manifest.layers[0].clone();
        manifest.layers.extend(words.map(|name| Layer { name: format!("{name}/packages"), ..base.clone() }));
        manifest
    }

    /// A control plane if its name starts with `cp`.
    fn node(name: &str, from: &str, to: &str) -> Subject {
        let (running, manifest) = (release(from), release(to));
        let role = if name.starts_with("cp") { Role::ControlPlane } else { Role::Worker };
        let inventory = Inventory {
            control_plane: (role == Role::ControlPlane).then(|| Versions::of(&running.contents)),
            running: Installed { manifest: running, verdict: Verdict::Good },
            idle: None,
            is_moving: false,
            slot_size: Some(1 << 20),
            blobs: BTreeSet::new(),
            images: BTreeSet::new(),
        };
        let release = Release { digest: Digest::of(""), manifest: manifest.clone(), blobs: "".into() };
        let offer = Offer { top: Bytes(Vec::new()), config: Bytes(Vec::new()), signatures: Vec::new() };
        let source = Some(Source { release, offer, is_signed: !to.contains("unsigned") });
        let target = Some(Arc::new(Target { manifest, source }));
        Subject { name: name.parse().unwrap(), role, inventory, standing: Standing::Member, target, is_selected: true }
    }

    fn refused(nodes: &[Subject], rollout: &Rollout, allowed: Allowed) -> String {
        Plan::new(nodes, rollout, allowed).refusals.check().err().map_or_default(|it| it.to_string())
    }

    #[test]
    fn what_could_break_a_cluster_is_refused() {
        let everything = Allowed { unsigned: true, dropped_layers: true, retry: true };
        let large = format!("n:1.34.3{}", " x".repeat(300));
        for (control_plane, (from, to), reason, can_be_allowed) in [
            ("n:1.34.3", ("n:1.32.3", "n:1.34.3"), "skips a minor", false),
            ("n:1.34.3", ("n:1.34.3", "n:1.33.4"), "never taken back", false),
            ("n:1.33.4", ("n:1.33.4", "n:1.34.3"), "newer than an API server", false),
            ("n:1.34.3", ("n:1.34.0", &large), "a slot has 1.00 MiB", false),
            ("n:1.34.3", ("n:1.34.0", "n:1.34.3 unsigned"), "not signed", true),
            ("n:1.34.3", ("gpu:1.34.3 nvidia", "n:1.34.3"), "lacks the layers nvidia", true),
            ("n:1.34.3", ("n:1.34.3", "n:1.34.0"), "", true),
            ("n:1.34.3", ("n:1.34.0 nfs", "n:1.34.3"), "", true),
            ("n:1.34.3", ("n:1.34.3", "gpu:1.34.3 nvidia"), "", true),
        ] {
            let nodes = [node("cp", control_plane, control_plane), node("w", from, to)];
            let said = refused(&nodes, &Rollout::default(), Allowed::default());
            assert!(said.contains(reason) && said.is_empty() == reason.is_empty(), "{from} -> {to}: {said}");
            assert_eq!(refused(&nodes, &Rollout::default(), everything).is_empty(), can_be_allowed, "{from} -> {to}");
        }
    }

    #[test]
    fn a_control_plane_that_fell_back_is_not_taken_back_with_its_node() {
        let mut nodes = [node("cp", "n:1.34.3", "n:1.34.3")];
        nodes[0].inventory.control_plane = Some(Versions::of(&release("n:1.35.0").contents));
        let said = refused(&nodes, &Rollout::default(), Allowed::default());
        assert!(
            said.contains("Kubernetes would go from 1.35.0 to 1.34.3") && said.contains("etcd would go from 3.6.5")
        );
    }

    #[test]
    fn a_release_that_failed_on_one_node_is_tried_on_no_other_unasked() {
        let nodes = [node("cp", "n:1.34.3", "n:1.34.3"), node("w", "n:1.34.0", "n:1.34.3")];
        let failed = [(release("n:1.34.3").root_hash, "it hung".to_owned())].into();
        let rollout = Rollout { failed, ..Rollout::default() };
        assert!(refused(&nodes, &rollout, Allowed::default()).contains("w: n:1.34.3 has failed before: it hung"));
        assert_eq!(refused(&nodes, &rollout, Allowed { retry: true, ..Allowed::default() }), "");
    }

    #[test]
    fn a_canary_among_the_control_planes_takes_all_api_servers_along_only_to_a_new_minor() {
        let planned = |to: &str| {
            let mut nodes = [node("w", "n:1.34.0", to), node("cp-1", "n:1.34.0", to), node("cp-2", "n:1.34.0", to)];
            (nodes[0].is_selected, nodes[2].is_selected) = (false, false);
            let plan = Plan::new(&nodes, &Rollout::default(), Allowed::default());
            plan.refusals.check().unwrap();
            plan.steps.iter().map(|it| format!("{} {:?} {}", it.node.name, it.parts, it.restarts)).collect::<Vec<_>>()
        };
        assert_eq!(planned("n:1.34.3"), ["cp-1 [Servers] true"]);
        assert_eq!(planned("n:1.35.0"), ["cp-1 [Servers, Etcd] true", "cp-2 [Servers, Etcd] false"]);
    }
}
