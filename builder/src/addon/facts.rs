//! What an addon's templates know of the cluster.

use kiln_spec::{
    image::KUBERNETES_REGISTRY,
    name::ProxyMode,
    net::{API_SERVER_PORT, Endpoint, Subnet},
};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Facts {
    pub cluster_name: String,
    pub node_count: usize,
    pub pod_subnets: Vec<Subnet>,
    pub service_subnets: Vec<Subnet>,
    pub dns_domain: String,
    pub proxy_mode: ProxyMode,
    pub api: Option<Endpoint>,
    pub kubernetes_version: String,
    pub image_repository: Option<String>,
}

/// Those of a plain cluster, which stand in where there is no cluster, or no image to ask for its version.
impl Default for Facts {
    fn default() -> Self {
        Self {
            cluster_name: "kubernetes".into(),
            node_count: 1,
            pod_subnets: "10.244.0.0/16".parse().into_iter().collect(),
            service_subnets: "10.96.0.0/12".parse().into_iter().collect(),
            dns_domain: "cluster.local".into(),
            proxy_mode: ProxyMode::Iptables,
            api: None,
            kubernetes_version: "1.34.0".into(),
            image_repository: None,
        }
    }
}

impl Facts {
    pub fn variables(&self) -> Value {
        let of_family = |ipv4| self.pod_subnets.iter().find(|subnet| subnet.is_ipv4() == ipv4).map(ToString::to_string);
        json!({
            "cluster_name": self.cluster_name,
            "node_count": self.node_count,
            "pod_subnet": self.pod_subnets.first(),
            "pod_subnets": self.pod_subnets,
            "pod_subnet_v4": of_family(true).unwrap_or_default(),
            "pod_subnet_v6": of_family(false).unwrap_or_default(),
            "service_subnet": self.service_subnets.first(),
            "service_subnets": self.service_subnets,
            "dns_address": self.service_subnets.first().and_then(|subnet| subnet.nth(10)),
            "dns_domain": self.dns_domain,
            "proxy_mode": self.proxy_mode,
            "api_host": self.api.as_ref().map_or_default(|api| api.host.to_string()),
            "api_port": self.api.as_ref().map_or(API_SERVER_PORT, |api| api.port),
            "kubernetes_version": self.kubernetes_version,
            "image_repository": self.image_repository.as_deref().unwrap_or(KUBERNETES_REGISTRY),
        })
    }
}
