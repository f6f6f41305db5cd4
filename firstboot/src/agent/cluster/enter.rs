//! Founding the cluster, and joining it.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kiln_plumbing::pki::Claim;
use kiln_spec::{
    api::Subject,
    net::{API_SERVER_PORT, Host},
    status::Standing,
};
use serde::de::IgnoredAny;

use super::{
    admission,
    decide::{self, Beginning, Entry},
    lock::{self, MEMBERS},
    peers, record, settings,
};
use crate::agent::{
    change,
    host::systemd,
    kube::{
        client::{Api, status_of},
        etcd::{self, Etcd},
        kubeadm, kubelet,
        object::{NODES, NodeObject},
    },
    node::Node,
    progress::say,
    state,
    threads::at_once,
};

const NO_CLUSTER: &str = "no control plane serves the cluster's API\nhint: start most of the control planes; if their \
                          disks are lost, `kiln etcd restore` brings the cluster back";

/// Ends with this node a voting member of etcd.
pub fn as_control_plane(node: &Node) -> Result<()> {
    if node.standing() == Standing::Member && !etcd::has_data() {
        say("etcd's data is gone, so this node joins again");
        node.set_standing(Standing::Joining)?;
    }
    if node.standing() == Standing::Blank {
        node.set_standing(node.until(|| begin(node))?)?;
    }
    match node.standing() {
        Standing::Founding => found(node)?,
        Standing::Joining => join(node)?,
        _ => return etcd::write_manifest(node, false),
    }
    node.set_standing(Standing::Member)
}

fn begin(node: &Node) -> Result<Standing> {
    let sees_api =
        probe(node)?.iter().any(|(_, ready)| ready.as_ref().err().is_none_or(|error| status_of(error).is_some()));
    let is_first = node.cluster().control_planes[0].name == *node.name();
    let witnesses = if is_first && !sees_api { peers::hear_witnesses(node) } else { Vec::new() };
    match decide::begin(is_first, sees_api, &witnesses) {
        Beginning::Found => Ok(Standing::Founding),
        Beginning::Join => Ok(Standing::Joining),
        Beginning::Wait(reason) => bail!(reason),
    }
}

/// The other API servers that the settings name, each with whether it is ready.
pub fn probe(node: &Node) -> Result<Vec<(Api, Result<()>)>> {
    let own = node
        .cluster()
        .control_planes
        .iter()
        .find(|listed| listed.name == *node.name())
        .and_then(|own| own.host.clone());
    let shared = node.cluster().api_endpoint().filter(|endpoint| Some(&endpoint.host) != own.as_ref());
    let endpoints = peers::others(node).into_iter().map(|(_, host)| host.with_port(API_SERVER_PORT)).chain(shared);
    let apis = endpoints.map(|endpoint| node.api_at(endpoint)).collect::<Result<Vec<_>>>()?;
    Ok(at_once(&apis, |api| (api.clone(), api.with_patience(3).check_ready())))
}

/// No API server has run yet, so whatever an interrupted attempt has left in etcd's folder holds nothing of value.
fn found(node: &Node) -> Result<()> {
    say("founding the cluster");
    etcd::set_aside(node)?;
    etcd::write_manifest(node, true)?;
    kubelet::service(node)?.run()?;
    node.until(|| etcd::check_health(node, node.ip()?).context("etcd has not started"))?;
    state::sync()
}

fn join(node: &Node) -> Result<()> {
    if etcd::has_data() {
        // It may have been promoted just before a power cut, and then the quorum may need it.
        etcd::write_manifest(node, false)?;
        kubelet::service(node)?.run()?;
    } else {
        etcd::set_aside(node)?;
    }
    let holder = format!("{}, which is joining", node.name());
    let look = || if has_vote(node) { Ok(None) } else { admitted(node).map(Some) };
    while let Some(api) = node.until(look)? {
        node.until(|| lock::take(&api, &MEMBERS, node.name().as_str(), &holder))?;
        match lock::release_after(&api, &MEMBERS, node.name().as_str(), || next_move(node, &api))? {
            Entry::Done => break,
            Entry::Wait(reason) => bail!(reason),
            Entry::Remove(_) | Entry::Add => {}
        }
    }
    etcd::manifest(node)?.seal(&node.state)
}

/// Asks this node's own etcd, since there may be no API server until this node starts one.
fn has_vote(node: &Node) -> bool {
    let entry = |ip| Ok(decide::enter(node.name().as_str(), ip, true, &Etcd::at(node, ip)?.list(true)?));
    etcd::has_data() && node.ip().and_then(entry).is_ok_and(|entry| entry == Entry::Done)
}

/// An API server of a cluster that is ready for this control plane, and that lists it.
fn admitted(node: &Node) -> Result<Api> {
    let (api, _) = probe(node)?.into_iter().find(|(_, ready)| ready.is_ok()).ok_or_else(|| anyhow!(NO_CLUSTER))?;
    let configuration = api.get::<IgnoredAny>("/api/v1/namespaces/kube-system/configmaps/kubeadm-config")?;
    ensure!(configuration.is_some(), "the first control plane is still founding the cluster");
    // A cluster that has no record is one that kubeadm made.
    let record = record::open(node, &api, || crate::agent::kube::addons::adopt(node, &api))?;
    let own: Subject = Claim::read(&node.metadata.identity.certificate)?.subject()?;
    if let Err(refusal) = admission::check(&record.roster, &own) {
        peers::heed(node, &refusal)?;
        bail!(refusal);
    }
    change::catch_up(node, record::settings_of(&api, &record, node.name())?)?;
    node.pause(Duration::ZERO)?;
    Ok(api)
}

/// Makes the moves towards membership that are possible now, and returns the last.
fn next_move(node: &Node, api: &Api) -> Result<Entry> {
    let mut addresses: Vec<IpAddr> = Vec::new();
    api.list(&format!("{NODES}?labelSelector=node-role.kubernetes.io/control-plane&"), |object: NodeObject| {
        addresses.extend(object.addresses().first());
        Ok(())
    })?;
    let ip = node.ip()?;
    addresses.retain(|other| *other != ip);
    // A cluster that has just been founded or restored has no Node of its control plane yet.
    if let Host::Ip(serving) = api.endpoint.host {
        addresses.push(serving);
    }
    let healthy = at_once(&addresses, |ip| etcd::check_health(node, *ip).is_ok().then_some(*ip));
    let etcd = Etcd::at(node, healthy.into_iter().flatten().next().context("no etcd member is part of a quorum")?)?;
    let entry = decide::enter(node.name().as_str(), ip, etcd::has_data(), &etcd.members()?);
    match entry {
        Entry::Remove(id) => {
            say(format_args!("removing the etcd member {id:x}, which has no data or never voted"));
            etcd.remove(id)?;
        }
        Entry::Add => {
            kubeadm::check_not_behind(node, api)?;
            say("joining the cluster");
            etcd::set_aside(node)?;
            etcd::manifest(node)?;
            kubelet::service(node)?.run()?;
            kubeadm::run(node, "join", &[kubeadm::join_configuration(node, "/etc/kubernetes/admin.conf")?])?;
        }
        Entry::Done | Entry::Wait(_) => {}
    }
    Ok(entry)
}

/// Ends with the kubelet running, with certificates from a control plane.
pub fn as_worker(node: &Node) -> Result<()> {
    if node.standing() == Standing::Member {
        node.until(|| kubelet::certify(node))?;
        return kubelet::service(node)?.run();
    }
    node.until(|| {
        settings::fetch_settings(node)?;
        node.pause(Duration::ZERO)?;
        kubelet::certify(node)?;
        let configuration = node.api()?.fetch("/api/v1/namespaces/kube-system/configmaps/kubelet-config");
        configuration.context("the cluster is not ready for workers")
    })?;
    node.set_standing(Standing::Joining)?;
    let service = kubelet::service(node)?;
    service.write()?;
    // A Node that the control plane has left in place is this machine's own, from an interrupted join.
    if node.api()?.node(node.name().as_str())?.is_none() {
        say("joining the cluster");
        kubeadm::run(node, "join", &[kubeadm::join_configuration(node, kubelet::KUBECONFIG)?])?;
        if systemd::is_active(service.unit) {
            service.note_started()?;
        }
    }
    service.run()?;
    node.set_standing(Standing::Member)
}
