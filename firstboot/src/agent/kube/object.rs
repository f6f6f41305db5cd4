//! The parts of Kubernetes' objects that the agent reads. The rest is skipped while parsing, which keeps it small.

use std::{collections::BTreeMap, net::IpAddr, sync::Mutex};

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::client::Api;

pub const NODES: &str = "/api/v1/nodes";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next_page: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub deletion_timestamp: Option<String>,
    pub owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
pub struct Owner {
    pub kind: String,
}

/// An object of any kind.
#[derive(Deserialize)]
pub struct Head {
    pub metadata: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
    pub taints: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
    addresses: Vec<NodeAddress>,
    pub node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub message: String,
}

#[derive(Deserialize)]
struct NodeAddress {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    #[serde(rename = "machineID")]
    pub machine_id: String,
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

impl NodeObject {
    pub fn addresses(&self) -> Vec<IpAddr> {
        let internal = self.status.addresses.iter().filter(|address| address.kind == "InternalIP");
        internal.filter_map(|address| address.address.parse().ok()).collect()
    }

    pub fn ready(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == "Ready")
    }
}

/// A ConfigMap, or a Secret with its values still in base64.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Data {
    pub metadata: Meta,
    pub data: BTreeMap<String, String>,
}

impl Api {
    pub fn node(&self, name: &str) -> Result<Option<NodeObject>> {
        self.get(&format!("{NODES}/{name}"))
    }

    /// Visits a collection page by page, and returns its resource version. `path` ends in `?` or `&`.
    pub fn list<T: DeserializeOwned>(&self, path: &str, mut visit: impl FnMut(T) -> Result<()>) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(bound = "T: DeserializeOwned")]
        struct Page<T> {
            metadata: Meta,
            items: Option<Vec<T>>,
        }
        let mut next = String::new();
        loop {
            let page: Page<T> = self.get(&format!("{path}limit=100&continue={next}"))?.context("no such collection")?;
            page.items.into_iter().flatten().try_for_each(&mut visit)?;
            next = page.metadata.next_page;
            if next.is_empty() {
                return Ok(page.metadata.resource_version);
            }
        }
    }
}

pub fn config_map(namespace: &str, name: &str, data: &Value) -> Value {
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "namespace": namespace, "name": name }, "data": data })
}

#[derive(Clone, PartialEq)]
pub struct Place {
    pub addresses: Vec<IpAddr>,
    pub pods: Vec<IpNet>,
}

/// Where each Node and its pods are.
#[derive(Default)]
pub struct Nodes(pub Mutex<BTreeMap<String, Place>>);
