//! The addons of `cluster.toml`, and the servers that images and charts come from.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use kiln_spec::{
    addon::{MAX_TOTAL_BYTES, ObjectId},
    metadata::Overrides,
    net::{API_SERVER_PORT, Host},
};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::{
    Cluster, overrides,
    table::{At, Faults, Item, Table},
};
use crate::{
    addon::{
        self, Addon, Facts, Rendered, Secrets, keys,
        login::{self, Server},
    },
    data::Folder,
};

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Supply {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_repository: Option<String>,
    #[serde(rename = "registry", skip_serializing_if = "BTreeMap::is_empty", serialize_with = "servers")]
    pub registries: BTreeMap<String, Server>,
    #[serde(rename = "chart_repository", skip_serializing_if = "BTreeMap::is_empty", serialize_with = "servers")]
    pub chart_repositories: BTreeMap<String, Server>,
}

fn servers<S: Serializer>(servers: &BTreeMap<String, Server>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(servers.iter().map(|(name, server)| (name, keys::given(server))))
}

/// What addons add to the nodes' settings. The file's own win.
#[derive(Clone, Debug, Default)]
pub struct Additions {
    pub patches: Vec<Overrides>,
    kubelet: Overrides,
    kube_proxy: Overrides,
}

impl Additions {
    pub fn kubelet(&self, own: &Overrides) -> Overrides {
        overrides::merged(own.clone(), &self.kubelet)
    }

    pub fn kube_proxy(&self, own: &Overrides) -> Overrides {
        overrides::merged(own.clone(), &self.kube_proxy)
    }
}

pub fn supply(top: &mut Table, folder: &Path) -> Supply {
    let mut servers = |key, name: fn(&str) -> Result<String>, check: fn(Server, &Path) -> Result<Server>| {
        let server = |item: Item| check(item.deserialize()?, folder).map_or_else(|error| item.fault(error), Some);
        top.get(key).map_or_default(|item| item.map(name, server))
    };
    let registries = servers("registry", registry_host, Server::check);
    let chart_repositories = servers("chart_repository", login::repository_url, Server::check_for_charts);
    let image_repository = top.get("image_repository").and_then(|item| item.parse_with(image_repository));
    Supply { image_repository: image_repository.map(|place| place.value), registries, chart_repositories }
}

fn registry_host(text: &str) -> Result<String> {
    let host = if text == "*" { text.to_owned() } else { login::place(text.trim_start_matches("https://"))? };
    ensure!(!host.contains('/'), "a registry is named by its host and port alone");
    Ok(if ["index.docker.io", "registry-1.docker.io"].contains(&&*host) { "docker.io".to_owned() } else { host })
}

fn image_repository(text: &str) -> Result<String> {
    let place = login::place(text.trim_start_matches("https://"))?;
    let host = place.split('/').next().unwrap_or_default();
    let name = format!("{place}/pause").parse::<oci_spec::distribution::Reference>();
    ensure!(
        name.is_ok_and(|name| name.registry() == host),
        "write a registry with or without a path, such as registry.example.org/k8s"
    );
    Ok(place)
}

/// In the order in which they are installed.
pub fn list(top: &mut Table, folder: &Path) -> Vec<At<Addon>> {
    let (faults, base) = (top.faults, Folder::Disk(folder.to_owned()));
    let mut addons: Vec<At<Addon>> = Vec::new();
    for item in top.get("addon").map_or_default(Item::list) {
        let (at, Some(keys)) = (item.at(), item.deserialize::<keys::Keys>()) else { continue };
        let title = keys.name.clone().unwrap_or_default();
        let load = || {
            let addon = Addon::load(keys, &base)?;
            ensure!(
                addons.iter().all(|other| other.name != addon.name),
                "it is listed twice\nhint: keep one, or give the other its own `name`"
            );
            let network = addons.iter().find(|other| other.is_network() && addon.is_network());
            ensure!(network.is_none(), "a cluster has one pod network, and another addon is that\nhint: keep one");
            Ok(addon)
        };
        match load() {
            Ok(value) => addons.push(At { at, value }),
            Err(error) => report(faults, at, &title, &error),
        }
    }
    addons.sort_by_key(|addon| !addon.is_network());
    addons
}

fn report(faults: &Faults, at: usize, name: &str, error: &anyhow::Error) {
    faults.add(addon::offset_of(error, faults.document, at), format_args!("the addon {name}: {error:#}"));
}

/// Fills each addon in, as far as that can be done without secrets and images.
pub fn check(faults: &Faults, cluster: &Cluster, addons: &[At<Addon>]) -> Additions {
    // They could not be read, which would make up other faults here.
    if cluster.network.pod_subnets.is_empty() || cluster.network.service_subnets.is_empty() {
        return Additions::default();
    }
    let (facts, mut additions, mut size) = (cluster.facts(), Additions::default(), 0);
    let mut owners: BTreeMap<ObjectId, &Addon> = BTreeMap::new();
    for At { at, value: addon } in addons {
        let mut check = || {
            addon.check_rules(&facts)?;
            addon.named_images()?;
            let Rendered { bundle, patches, kubelet, kube_proxy } = addon.render(&facts, Secrets::StandIns)?;
            size += addon.pack(&bundle)?.gzip.0.len();
            ensure!(
                size <= MAX_TOTAL_BYTES,
                "compressed, the addons up to here are larger than the limit of {} KiB\nhint: take charts from a repository",
                MAX_TOTAL_BYTES >> 10
            );
            for id in bundle.ids().filter(|id| id.kind != "Namespace") {
                if let Some(other) = owners.insert(id.clone(), addon) {
                    anyhow::bail!("the addon {} has {id} too\nhint: keep it in one", other.name);
                }
            }
            additions.patches.extend(patches);
            let over = |earlier: Overrides, later| overrides::merged(later, &earlier);
            additions.kubelet = kubelet.into_iter().fold(std::mem::take(&mut additions.kubelet), over);
            additions.kube_proxy = kube_proxy.into_iter().fold(std::mem::take(&mut additions.kube_proxy), over);
            Ok(())
        };
        if let Err(error) = check() {
            report(faults, *at, addon.name.as_str(), &error);
        }
    }
    additions
}

impl Cluster {
    /// The Kubernetes version is a stand-in: only an image or a running cluster knows it.
    pub fn facts(&self) -> Facts {
        let first = || self.host(self.control_planes().next()?);
        let own = self.control_plane.vip.map(Host::Ip).or_else(first).map(|host| host.with_port(API_SERVER_PORT));
        Facts {
            cluster_name: self.name.to_string(),
            node_count: self.nodes.len(),
            pod_subnets: self.network.pod_subnets.clone(),
            service_subnets: self.network.service_subnets.clone(),
            dns_domain: self.network.dns_domain.to_string(),
            proxy_mode: self.network.proxy_mode,
            api: self.control_plane.endpoint.clone().or(own),
            image_repository: self.supply.image_repository.clone(),
            ..Facts::default()
        }
    }
}
