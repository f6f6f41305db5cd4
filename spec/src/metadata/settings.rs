//! The part of the metadata that comes from `cluster.toml`, and that `kiln apply` can replace.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::network::Network;
use crate::{
    addon::Login,
    image,
    name::{AddonName, ClusterName, DnsName, LabelKey, LabelValue, NodeName, ProxyMode, Role, Taint},
    net::{API_SERVER_PORT, Endpoint, Host, Subnet},
    signature::PublicKey,
    storage::Storage,
    text::{Bytes, Secret, checked_string},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The cluster's revision: 0 at first, and one more with each `kiln apply` and `kiln remove`. Of all the metadata
    /// that a node finds, the highest generation wins. In a tie, a volume wins over the copy on `state`.
    pub generation: u64,
    pub cluster: ClusterSettings,
    pub node: NodeSettings,
    /// A control plane has this, and a worker never.
    pub roster: Option<Roster>,
}

/// Part of a Kubernetes configuration document, merged over ours: tables merge by key, lists of `{name, …}` tables
/// such as `extraArgs` merge by name, and any other value replaces ours.
pub type Overrides = serde_json::Map<String, serde_json::Value>;

/// What is the same for all nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    pub name: ClusterName,
    /// In the order of the file. Only the first may found the cluster.
    pub control_planes: Vec<ControlPlane>,
    /// Held by one healthy control plane at a time. Not together with `endpoint`.
    pub vip: Option<IpAddr>,
    /// The user's load balancer.
    pub endpoint: Option<Endpoint>,
    /// Whether control planes take workloads.
    pub schedulable: bool,
    /// One, or one of each family. The first decides the cluster's main family.
    pub pod_subnets: Vec<Subnet>,
    pub service_subnets: Vec<Subnet>,
    pub dns_domain: DnsName,
    pub proxy_mode: ProxyMode,
    /// False where something else provides the pod network.
    pub builtin_network: bool,
    #[serde(default)]
    pub network_addon: Option<AddonName>,
    /// In place of the registry in the name of every built-in image.
    #[serde(default)]
    pub image_repository: Option<String>,
    /// Merged over the objects of CoreDNS and kube-proxy that have their kind and name.
    #[serde(default)]
    pub patches: Vec<Overrides>,
    /// False only while an adopted cluster still has API servers that lack our key.
    pub encrypt_secrets: bool,
    /// Further names for the API servers' certificates. They always hold `localhost` and the loopback addresses.
    #[serde(default)]
    pub certificate_names: Vec<Host>,
    /// Over kubeadm's `ClusterConfiguration`, v1beta4.
    #[serde(default)]
    pub kubeadm: Overrides,
    /// Over the `KubeProxyConfiguration`.
    #[serde(default)]
    pub kube_proxy: Overrides,
    /// A node takes a release only if one of these has signed it. Empty: any release.
    #[serde(default)]
    pub trusted_keys: Vec<PublicKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlPlane {
    pub name: NodeName,
    /// Where other nodes reach it. Only the one node of a cluster may lack this.
    pub host: Option<Host>,
}

impl ClusterSettings {
    /// The name that a built-in image has in this cluster.
    pub fn moved(&self, image: &str) -> String {
        image::moved(image, self.image_repository.as_deref())
    }

    /// Where the API is reached, unless the only control plane has no fixed address.
    pub fn api_endpoint(&self) -> Option<Endpoint> {
        let host = self.vip.map(Host::Ip).or_else(|| self.control_planes.first()?.host.clone());
        self.endpoint.clone().or(host.map(|host| host.with_port(API_SERVER_PORT)))
    }
}

/// What is one node's own, after `[defaults]` and its group have been merged in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeSettings {
    pub name: NodeName,
    pub role: Role,
    /// The release that the node should run, as `cluster.toml` names it.
    pub image: Option<String>,
    #[serde(default)]
    pub network: Network,
    #[serde(default)]
    pub storage: Storage,
    /// Empty: those that DHCP offers.
    #[serde(default)]
    pub dns: Vec<IpAddr>,
    #[serde(default)]
    pub dns_search: Vec<DnsName>,
    /// Absent: those that DHCP offers, else the image's. Empty: none is asked, as on local nodes.
    pub time_servers: Option<Vec<Host>>,
    /// Root's. With none, sshd does not run.
    #[serde(default)]
    pub ssh_keys: Vec<SshKey>,
    /// Added to `/etc/hosts`.
    #[serde(default)]
    pub hosts: BTreeMap<IpAddr, Vec<DnsName>>,
    pub proxy: Option<Proxy>,
    /// By `HOST[:PORT]`, or `*` for all others.
    #[serde(default)]
    pub registries: BTreeMap<String, Registry>,
    #[serde(default)]
    pub files: Vec<File>,
    #[serde(default)]
    pub hooks: Vec<Hook>,
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    #[serde(default)]
    pub annotations: BTreeMap<LabelKey, String>,
    #[serde(default)]
    pub taints: Vec<Taint>,
    /// Over the `KubeletConfiguration`.
    #[serde(default)]
    pub kubelet: Overrides,
}

checked_string!(
    /// One line of `authorized_keys`.
    SshKey,
    |text| {
        let text = text.trim_start_matches('\u{feff}');
        ensure!(!text.contains("PRIVATE KEY"), "this is a private SSH key: give the public one, from the `.pub` file");
        let is_kind = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| word.starts_with(kind));
        let has_key =
            text.split_whitespace().skip_while(|word| !is_kind(word)).nth(1).is_some_and(|key| key.starts_with("AAAA"));
        ensure!(
            has_key && !text.contains(['\n', '\r', '\0']),
            "an SSH key is one line, such as `ssh-ed25519 AAAA… name`"
        );
        Ok(text.to_owned())
    }
);

/// The proxy through which containerd and hooks reach out. The cluster's own addresses and names bypass it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    /// A URL, which may hold a password.
    pub http: Option<Secret>,
    pub https: Option<Secret>,
    pub no_proxy: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// URLs, which are tried before the registry itself. Each has the login of its own host.
    pub mirrors: Vec<String>,
    pub login: Login,
}

checked_string!(
    /// An absolute path on a node, outside what is read-only or the kernel's.
    NodePath,
    |text| {
        let parts: Vec<&str> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
        let plain = text.starts_with('/') && !text.ends_with('/') && !parts.contains(&"..") && parts.len() > 1;
        ensure!(plain && !text.contains(char::is_control), "`{text}` is not the absolute path of a file in a folder");
        ensure!(
            !["usr", "bin", "sbin", "lib", "lib64", "proc", "sys", "dev"].contains(&parts[0]),
            "`{text}` cannot be written on a node: use /etc, /opt or /var, or bake the file into a layer"
        );
        Ok(format!("/{}", parts.join("/")))
    }
);

/// Written at each boot, owned by root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: NodePath,
    pub mode: u32,
    pub content: Bytes,
}

/// A script that runs as root, under `/bin/sh` unless it starts with `#!`. It runs until it has succeeded once for its
/// event, so also again after a power cut, and holds up the steps behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    pub when: HookTime,
    /// What messages call it, such as its file's name.
    pub name: String,
    pub script: Secret,
}

/// An install is a node's first boot. An upgrade is its first boot of another release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HookTime {
    PreInstall,
    PostInstall,
    PreUpgrade,
    PostUpgrade,
}

/// The nodes that belong to the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Roster {
    pub nodes: BTreeMap<NodeName, Listing>,
    /// The revision that each `kiln remove` made. That name's certificates of a lower generation are refused for ever.
    pub removed: BTreeMap<NodeName, u64>,
}

/// What control planes know of a node without taking its word for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub role: Role,
    /// Its fixed addresses. Empty: DHCP.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<LabelKey, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

impl From<&NodeSettings> for Listing {
    fn from(node: &NodeSettings) -> Self {
        Self {
            role: node.role,
            addresses: node.network.addresses.iter().map(|address| address.ip()).collect(),
            labels: node.labels.clone(),
            annotations: node.annotations.clone(),
            taints: node.taints.clone(),
        }
    }
}

impl Settings {
    /// What the agent relies on and the types cannot say.
    pub fn check(&self) -> Result<()> {
        let Self { cluster, node, roster, .. } = self;
        let is_control_plane = node.role == Role::ControlPlane;
        ensure!(roster.is_some() == is_control_plane, "only a control plane's metadata holds the node list");
        let listed = cluster.control_planes.iter().any(|listed| listed.name == node.name);
        ensure!(listed == is_control_plane, "the role of {} does not fit the list of control planes", node.name);
        ensure!(is_control_plane || cluster.api_endpoint().is_some(), "a worker needs the control plane's address");
        ensure!(
            cluster.vip.is_none() || cluster.endpoint.is_none(),
            "a cluster has a `vip` or an `endpoint`, not both"
        );
        ensure!(!cluster.pod_subnets.is_empty(), "the cluster has no pod subnet");
        let has_dns_address = cluster.service_subnets.first().is_some_and(|subnet| subnet.nth(10).is_some());
        ensure!(has_dns_address, "the service subnet is missing or too small");
        node.network.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_only_where_a_node_can_write() {
        assert_eq!("/etc//./motd".parse::<NodePath>().unwrap().as_str(), "/etc/motd");
        for text in ["etc/motd", "/etc/../usr/x", "/usr/bin/x", "/lib/x", "/etc/", "/etc", "/etc/a\nb"] {
            assert!(text.parse::<NodePath>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_ssh_key_is_one_public_line() {
        assert!("\u{feff}ssh-ed25519 AAAAC3 me@host\r\n".parse::<SshKey>().is_ok());
        assert!("from=\"192.0.2.1\" ecdsa-sha2-nistp256 AAAAE2".parse::<SshKey>().is_ok());
        for text in ["~/.ssh/id.pub", "ssh-rsa AAAAB3\nssh-rsa AAAAB4", "-----BEGIN OPENSSH PRIVATE KEY-----"] {
            assert!(text.parse::<SshKey>().is_err(), "{text}");
        }
    }
}
