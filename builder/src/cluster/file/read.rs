//! The top of `cluster.toml`.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use kiln_spec::{
    metadata::Overrides,
    name::{ProxyMode, Role},
    signature::PublicKey,
};
use toml::de::DeTable;

use super::{
    Cluster, ControlPlane, Network, PodNetwork, addons,
    checks::{self, Draft},
    node::{self, Entry},
    overrides,
    table::{At, Faults, Item, Table, values},
};
use crate::{
    document::{Document, suggest},
    release::keys,
};

const UNSUPPORTED: &[(&str, &str)] = &[("scheduler", "scheduler configurations outside the addon `scheduler`")];

/// Whether it has a key that no profile or layer has.
pub fn is_cluster_file(document: &Document) -> bool {
    let (top, _) = DeTable::parse_recoverable(&document.text);
    let keys = ["node", "nodes", "image", "control_plane", "network", "defaults", "group"];
    keys.iter().any(|key| top.get_ref().contains_key(*key))
}

pub fn cluster(document: &Document, folder: &Path) -> Result<Cluster> {
    let faults = Faults::new(document);
    let cluster = top(Table::root(&faults)?, folder);
    faults.report()?;
    cluster.context("the cluster file is incomplete")
}

fn top(mut top: Table, folder: &Path) -> Option<Cluster> {
    top.unsupported(UNSUPPORTED);
    let name = top.require("name", "\"lab\"").and_then(|name| name.parse());
    let image = top.get("image").map(|image| image.parse_with(node::image));
    let (mut control_plane, mut network) = (top.section("control_plane"), top.section("network"));
    let (supply, listed) = (addons::supply(&mut top, folder), addons::list(&mut top, folder));
    let has_network = listed.iter().any(|addon| addon.is_network());
    let mut subnets = |key, default: &str| match network.get(key) {
        Some(item) if item.is_empty_list() => item.fault("name at least one subnet").unwrap_or_default(),
        Some(item) => item.all_words(str::parse),
        None => default.parse().into_iter().map(|value| At { at: network.at, value }).collect(),
    };
    let draft = Draft {
        control_plane_at: control_plane.at,
        has_vip_or_endpoint: control_plane.has("vip") || control_plane.has("endpoint"),
        vip: control_plane.get("vip").and_then(|vip| vip.parse_with(super::addresses::ip)),
        endpoint: control_plane.parse("endpoint"),
        pod_subnets: subnets("pod_subnet", "10.244.0.0/16"),
        service_subnets: subnets("service_subnet", "10.96.0.0/12"),
        pod_network: network
            .get("pod_network")
            .map_or(Some(if has_network { PodNetwork::None } else { PodNetwork::Builtin }), |item| {
                Some(item.parse_with(|text| pod_network(text, has_network))?.value)
            }),
        kubeadm: overrides::kubeadm(top.section("kubeadm")),
        nodes: nodes(&mut top, folder, &Entry::with_image(image.clone())),
    };
    checks::run(top.faults, &draft);

    let has_workers = draft.nodes.iter().any(|node| node.role() == Some(Role::Worker));
    let control_plane = ControlPlane {
        vip: draft.vip.map(|vip| vip.value),
        endpoint: draft.endpoint.map(|endpoint| endpoint.value),
        schedulable: control_plane.get("schedulable").and_then(|item| item.flag()).unwrap_or(!has_workers),
        certificate_names: control_plane.get("certificate_names").map_or_default(|item| values(item.words(str::parse))),
    };
    let dns_domain = network.parse("dns_domain").map(|domain| domain.value);
    let proxy_mode = network.parse("proxy_mode").map_or(ProxyMode::Iptables, |mode| mode.value);
    let kube_proxy = overrides::kube_proxy(top.section("kube_proxy"));
    let trusted_keys = top.get("trusted_keys").map_or_default(Item::list);
    let trusted_keys = values(trusted_keys.iter().filter_map(|key| key.parse_with(|text| trusted_key(text, folder))));
    let cluster = Cluster {
        folder: folder.to_owned(),
        name: name?.value,
        image: image.flatten().map(|image| image.value),
        control_plane,
        network: Network {
            pod_subnets: values(draft.pod_subnets),
            service_subnets: values(draft.service_subnets),
            dns_domain: dns_domain.or_else(|| "cluster.local".parse().ok())?,
            proxy_mode,
            pod_network: draft.pod_network?,
        },
        kubeadm: draft.kubeadm,
        kube_proxy,
        trusted_keys,
        supply,
        addons: Vec::new(),
        additions: addons::Additions::default(),
        groups: draft
            .nodes
            .iter()
            .filter_map(|node| Some((node.group.as_ref()?.value.clone(), Overrides::new())))
            .collect(),
        nodes: draft.nodes.into_iter().map(|keys| keys.value.into_node()).collect::<Option<_>>()?,
    };
    Some(Cluster { additions: addons::check(top.faults, &cluster, &listed), addons: values(listed), ..cluster })
}

/// Each node's keys, over its group's, over `[defaults]`, over `base`.
fn nodes(top: &mut Table, folder: &Path, base: &Entry) -> Vec<At<Entry>> {
    let faults = top.faults;
    let defaults = Entry::read(top.section("defaults"), folder).over(base);
    let groups: BTreeMap<String, Entry> = top.section("group").rest().map(node::group_name, |group| {
        let keys = group.table().map_or_default(|group| Entry::read(group, folder));
        if let Some(inner) = &keys.group {
            faults.add(inner.at, "a group cannot be in a group\nhint: put what groups share in `[defaults]`");
        }
        Some(keys.over(&defaults))
    });
    let listed = top.get("node").map_or_default(Item::list);
    if listed.is_empty() {
        faults.add(0, "the cluster has no nodes\nhint: add a `[[node]]` with a `name` and `role = \"control-plane\"`");
    }
    let read = |table: Table| {
        let at = table.at;
        let own = Entry::read(table, folder);
        let Some(group) = own.group.as_ref().or(defaults.group.as_ref()) else {
            return own.over(&defaults).complete(at, faults);
        };
        if let Some(shared) = groups.get(&group.value) {
            return own.over(shared).complete(at, faults);
        }
        let hint = suggest(group, groups.keys().map(String::as_str));
        let hint = if hint.is_empty() { format!("\nhint: add a `[group.{}]`", group.value) } else { hint };
        faults.add(group.at, format_args!("there is no group `{}`{hint}", group.value));
        At { at, value: own.over(&defaults).with_own_gateways() }
    };
    listed.into_iter().filter_map(Item::table).map(read).collect()
}

/// The key itself, or the path of its file.
fn trusted_key(text: &str, folder: &Path) -> Result<PublicKey> {
    if text.contains("-----") {
        return text.parse();
    }
    text.parse().or_else(|_| keys::read_public(&folder.join(text.trim())))
}

fn pod_network(text: &str, has_addon: bool) -> Result<PodNetwork> {
    let word = text.to_lowercase().replace(['-', '_', ' '], "");
    ensure!(
        !["calico", "cilium", "flannel"].contains(&&*word),
        "take this out, and add an `[[addon]]` with `name = \"{word}\"`"
    );
    match &*word {
        "builtin" if has_addon => bail!("an addon is the pod network\nhint: take out one of the two"),
        "builtin" => Ok(PodNetwork::Builtin),
        "none" => Ok(PodNetwork::None),
        _ => bail!("`{text}` is not a pod network: write `builtin` or `none`"),
    }
}
