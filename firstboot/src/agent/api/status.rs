//! The node's status, looked at afresh for each request.

use std::thread;

use anyhow::{Context, Result};
use kiln_spec::status::{EtcdMember, Health, Standing, Status};

use crate::agent::{
    addons,
    host::network::is_local,
    kube::{
        etcd::{self, Etcd},
        kubelet,
    },
    node::Node,
    threads::lock,
};

const PATIENCE_SECONDS: u64 = 4;

pub fn gather(node: &Node) -> Status {
    let (report, standing) = (node.progress.report(node.pass), node.standing());
    let inside = || (standing == Standing::Member).then_some(()).context("not part of the cluster");
    let (kubernetes, (etcd, etcd_members)) = thread::scope(|scope| {
        let kubernetes = scope.spawn(|| health("Ready", &inside().and_then(|()| check_kubernetes(node))));
        let etcd = if node.is_control_plane() { look_at_etcd(node, inside()) } else { (None, Vec::new()) };
        (kubernetes.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), etcd)
    });
    // A node whose network is missing is not healthy, and the cause is with the addons.
    let api = node.api().ok().filter(|_| etcd.as_ref().is_some_and(|etcd| etcd.healthy));
    Status {
        addons: api.and_then(|api| addons::store::statuses(&api.with_patience(PATIENCE_SECONDS / 2)).ok()),
        name: node.name().clone(),
        role: node.settings().role,
        ready: report.is_done && kubernetes.healthy && etcd.as_ref().is_none_or(|etcd| etcd.healthy),
        release: format!("{}:{}", node.release.name, node.release.version),
        kubernetes_version: node.release.kubernetes.clone(),
        generation: node.metadata.settings.generation,
        boot_id: node.boot_id.clone(),
        addresses: node.link().addresses,
        step: if standing == Standing::Removed { "removed".to_owned() } else { report.step },
        error: report.error,
        steps: report.steps,
        kubernetes,
        etcd,
        etcd_members,
        holds_vip: node.cluster().vip.is_some_and(is_local),
        standing,
        gpus: node.gpus.status(),
        needs_reboot: lock(&node.trial).needs_reboot.clone(),
    }
}

fn check_kubernetes(node: &Node) -> Result<()> {
    let api = node.api()?.with_patience(PATIENCE_SECONDS);
    if node.is_control_plane() {
        api.check_ready()?;
    }
    kubelet::check_ready(node, &api)
}

fn look_at_etcd(node: &Node, inside: Result<()>) -> (Option<Health>, Vec<EtcdMember>) {
    let mut members = Vec::new();
    let checked = inside.and_then(|()| {
        let listed = Etcd::at(node, node.ip()?)?.list(false)?;
        members.extend(listed.into_iter().map(|member| EtcdMember { name: member.name, voting: member.is_voter }));
        etcd::check_health(node, node.ip()?)
    });
    members.sort_by(|a, b| a.name.cmp(&b.name));
    (Some(health("healthy", &checked)), members)
}

fn health(good: &str, checked: &Result<()>) -> Health {
    let detail = |error: &anyhow::Error| format!("{error:#}").lines().next().unwrap_or_default().to_owned();
    Health { healthy: checked.is_ok(), detail: checked.as_ref().map_or_else(detail, |()| good.to_owned()) }
}
